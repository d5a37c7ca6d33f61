#!/bin/bash
# One run on several nodes, with a worker in each task:
#   sbatch train.sbatch atari-fast --env Qbert --run-dir qbert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --mpi=pmi2 --kill-on-bad-exit ppo-mx train "$@" --resume
status=$?
# 130 means that the warning came, two minutes before the time limit, and that the run is saved.
if [ $status = 130 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
