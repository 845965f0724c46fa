"""Running a plan, on Slurm or on this machine, and telling how it goes."""
