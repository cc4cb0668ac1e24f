#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
# Ends a job that has hung, and has SLURM start it again, up to three times. Give it your command:
#   sbatch requeue.sbatch torchrun --nproc-per-node 8 train.py
export TRACKMERGE_EXIT_ON_STALL=${TRACKMERGE_EXIT_ON_STALL:-15min}

srun --kill-on-bad-exit trackmerge run -- "$@" && exit
if ((${SLURM_RESTART_COUNT:-0} < 3)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
