#!/bin/bash
# A sweep as a job array. Every job runs the same command, and trains one free run at a time:
#   sbatch sweep.sbatch atari-fast --grid env Pong Qbert --seeds 1-3 --sweep-dir study
#SBATCH --array=1-6
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning comes two minutes before the time limit. srun passes it on, and the run saves and stops.
warned=false
trap 'warned=true; kill -USR1 $!' USR1
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" ppo-mx sweep "$1" --jobs 1 "${@:2}" &
wait $!
status=$?
if $warned; then
    wait $!  # The warning cut the first wait short.
    status=$?
    if [ $status != 0 ]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; fi
fi
exit $status
