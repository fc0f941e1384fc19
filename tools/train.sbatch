#!/bin/bash
# A run on Slurm that saves before its time limit, goes back into the queue, and resumes. With normlab's environment
# active, and a task for each GPU:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 tools/train.sbatch --config gpt_1b
#
#SBATCH --job-name=normlab
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300

srun --kill-on-bad-exit=0 --wait=300 "${NORMLAB_PYTHON:-python}" -m normlab.train "$@"
status=$?

# 75 is "stopped and resumable". The limit ends a job that stops for a lasting reason, such as a full disk.
if [ "$status" -eq 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${NORMLAB_MAX_REQUEUES:-50}" ]; then
    # In an array, one task's plain id is also the id of the whole array.
    job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}}
    scontrol requeue "${job:-$SLURM_JOB_ID}"
fi
exit "$status"
