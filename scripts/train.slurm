#!/usr/bin/env bash
# From the checkout: sbatch scripts/train.slurm RUN_DIR [overrides]
# RUN_DIR must be on a file system that all nodes share.
#SBATCH --job-name=unet3d
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run_dir=${1:?Usage: sbatch scripts/train.slurm RUN_DIR [overrides]}
shift
bin=${VIRTUAL_ENV:-.venv}/bin
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))

# torchrun passes SIGTERM on to the ranks, and would kill them 30 s later, perhaps in mid-save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150
started=$(mktemp)
trap 'rm -f "$started"' EXIT

status=0
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$bin/torchrun" \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:$port" --rdzv-id="$SLURM_JOB_ID" \
  -m unet3d.train "run.dir=$run_dir" "$@" || status=$?

# torchrun turns every failure into status 1; the run folder has the real one.
if [ "$run_dir/status.json" -nt "$started" ] && grep -q '"state": "preempted"' "$run_dir/status.json"; then
  # This fails, as it should, for a job that was ended with scancel.
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
