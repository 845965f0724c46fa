#!/bin/bash
# The curate stage of a planned run, as a job of its own.
#   sbatch curate.sbatch "$(prepkit plan --all --save-dir "$SCRATCH/prepared")"
#SBATCH --job-name=prepkit-curate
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
printf '%s\n' curate "${SLURM_ARRAY_TASK_COUNT:-1}" "$SLURM_JOB_NAME" \
    "$(readlink /proc/$$/fd/2)" >"$prepkit_run/logs/${element:-$SLURM_JOB_ID}.started" || true

exec prepkit work "$prepkit_run" curate
