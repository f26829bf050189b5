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
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # jobs that share a node must not share a port

# torchrun passes on only the signals it is told to, and by default kills the ranks 30 seconds later, in mid-save.
# From torch 2.12 on, this variable gives them longer.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
# From SLURM 22.05 until 23.11, srun does not inherit the job's cores.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:$port" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@" &
step=$!

# USR1 warns of the time limit. TERM is a pre-emption, which SLURM requeues by itself, or scancel. After TERM the ranks
# have only the partition's GraceTime and the cluster's KillWait to save in: by default 0 and 30 seconds.
signal=
trap 'signal=USR1; kill -USR1 "$step"' USR1 # srun forwards it to its tasks
trap 'signal=TERM; kill -USR1 "$step"' TERM
wait "$step"
status=$?
if [ -n "$signal" ]; then
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal cuts a wait short; the ranks are still saving
    if [ "$signal" = USR1 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
    exit 0
fi
exit "$status"
