#!/bin/bash
# A sweep as a job array. Every job runs the same command, and takes the runs that are free:
#   sbatch sweep.sbatch atari-fast --grid env Pong Qbert --seeds 1-3 --sweep-dir study
#SBATCH --array=1-6
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ppo-mx sweep "$@"
status=$?
# 130 means that the warning came, two minutes before the time limit, and that every run is saved.
if [ $status = 130 ]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; fi
exit $status
