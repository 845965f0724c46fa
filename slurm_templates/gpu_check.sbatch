#!/bin/bash
# The loader check on a GPU. It fails if torch sees none.
#   sbatch --partition gpu slurm_templates/gpu_check.sbatch "$SCRATCH"/prepared/bert/*
#SBATCH --job-name=prepkit-check
#SBATCH --gres=gpu:1
#SBATCH --mem=4G
#SBATCH --time=00:30:00
set -euo pipefail

exec prepkit check --device cuda "$@"
