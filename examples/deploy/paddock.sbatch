#!/bin/bash
#SBATCH --job-name=paddock
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# One replica on each node: sbatch paddock.sbatch MODEL. Set PADDOCK_API_KEY first, as the API is open to the network.
set -euo pipefail

PADDOCK_CLUSTER_TOKEN=$(openssl rand -hex 32)
export PADDOCK_CLUSTER_TOKEN
first=$SLURMD_NODENAME
others=$((SLURM_JOB_NUM_NODES - 1))

if ((others > 0)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$first" paddock join "$first:7000" &
fi
exec paddock serve "$1" --host 0.0.0.0 --listen 0.0.0.0:7000 \
    --nnodes "$SLURM_JOB_NUM_NODES" --data-parallel-size "$SLURM_JOB_NUM_NODES"
