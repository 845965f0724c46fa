#!/bin/bash
# Prepare on one node, with plain sbatch. The arguments are those of `prepkit run`:
#   sbatch slurm_templates/single_node.sbatch --all --save-dir "$SCRATCH/prepared"
# Where compute nodes have no network, add --data-root with a mirror from `prepkit fetch`.
#SBATCH --job-name=prepkit
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=02:00:00
set -euo pipefail

exec prepkit run "$@"
