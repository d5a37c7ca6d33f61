#!/bin/bash
# One run on several nodes, with a worker in each task:
#   sbatch train.sbatch atari-fast --env Qbert --run-dir qbert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning comes two minutes before the time limit. srun passes it on, and the run saves and stops.
warned=false
trap 'warned=true; kill -USR1 $!' USR1
srun --mpi=pmi2 --kill-on-bad-exit ppo-mx train "$@" --resume &
wait $!
status=$?
if $warned; then
    wait $!  # The warning cut the first wait short.
    status=$?
    if [ $status != 0 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit $status
