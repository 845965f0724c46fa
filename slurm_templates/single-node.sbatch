#!/bin/bash
# Plan, tokenize and seal in one job. The arguments are those of `prepkit run`.
#   sbatch single-node.sbatch --all --data-root "$SCRATCH/mirror" --save-dir "$SCRATCH/prepared"
#SBATCH --job-name=prepkit-run
#SBATCH --cpus-per-task=4
#SBATCH --mem=5G
#SBATCH --time=120
#SBATCH --requeue
set -eo pipefail

exec prepkit run "$@"
