#!/bin/bash
# Fill a mirror from a transfer node. The arguments are those of `prepkit fetch`.
#   sbatch fetch.sbatch --all --data-root "$SCRATCH/mirror"
#SBATCH --job-name=prepkit-fetch
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --time=120
#SBATCH --requeue
set -eo pipefail

exec prepkit fetch "$@"
