#!/bin/sh
# Runs the driver, which asks Slurm for its workers. From the project's root:
#   sbatch deploy/slurm/nightly.sbatch deploy/slurm/job.toml
#SBATCH --job-name=dsemiboost
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --time=20:00:00
#SBATCH --dependency=singleton
#SBATCH --requeue
#SBATCH --open-mode=append

# The workers' sbatch calls would otherwise inherit this job's own resources.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_CPUS_PER_TASK

# With exec, Slurm's SIGTERM reaches the driver, which then cancels its workers.
exec dsemiboost run "$@"
