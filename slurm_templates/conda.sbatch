#!/bin/bash
# The CPU array, where Python comes from conda's environment $PREPKIT_CONDA_ENV.
#   sbatch conda.sbatch "$(prepkit plan --all --save-dir "$SCRATCH/prepared")"
#SBATCH --job-name=prepkit-tokenize
#SBATCH --cpus-per-task=4
#SBATCH --mem=5G
#SBATCH --time=120
#SBATCH --requeue
#SBATCH --array=0-7
#SBATCH --signal=B:USR2@90
#SBATCH --open-mode=append
set -eo pipefail

eval "$(conda shell.bash hook)"
conda activate "${PREPKIT_CONDA_ENV:-prepkit}"
exec prepkit work "${1:?give the run folder that prepkit plan printed}" tokenize
