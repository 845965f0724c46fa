#!/bin/bash
# The CPU array, with Python inside a container.
# The image must hold this prepkit, and see the data and the save folder.
#   sbatch apptainer.sbatch "$(prepkit plan --all --save-dir "$SCRATCH/prepared")"
#SBATCH --job-name=prepkit-tokenize
#SBATCH --cpus-per-task=4
#SBATCH --mem=5G
#SBATCH --time=120
#SBATCH --requeue
#SBATCH --array=0-7
#SBATCH --signal=B:USR2@90
#SBATCH --open-mode=append
set -eo pipefail

prepkit_run="${1:?give the run folder that prepkit plan printed}"
# So that `prepkit status` finds this job's log even if a line below fails.
element=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
printf '%s\n' tokenize "${SLURM_ARRAY_TASK_COUNT:-1}" "$SLURM_JOB_NAME" \
    "$(readlink /proc/$$/fd/2)" >"$prepkit_run/logs/${element:-$SLURM_JOB_ID}.started" || true

exec apptainer exec "${PREPKIT_IMAGE:?name the image}" python -P -m prepkit work "$prepkit_run" tokenize
