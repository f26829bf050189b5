#!/bin/bash
# Trains until done across time limits and pre-emptions. From the checkout:
#   sbatch docs/examples/requeue.sbatch train/mamba_infinite.py --preset paper --output-dir runs/long
#SBATCH --job-name=longzoo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# B: sends the warning to this shell, ten minutes before the limit.
#SBATCH --signal=B:USR1@600
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun passes on only the signals it is told to, and by default kills the ranks 30 seconds later, in mid-save.
# Its shutdown time-out is set by this variable or by --shutdown-timeout.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@" &
step=$!

warned=false
trap 'warned=true; kill -USR1 "$step"' USR1 # srun forwards it to its tasks
wait "$step"
status=$?
if $warned; then
    wait "$step" # the signal cut the first wait short; the ranks are still saving
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit "$status"
