#!/usr/bin/env bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append
# usage: sbatch examples/slurm.sh CONFIG.yaml [key=value ...]
#
# --mem=0 gives the job all of a node's memory, which --exclusive alone does not.
# --signal makes the run save and stop 15 minutes before the time limit, since at the limit srun kills it at once.
#   Allow at least the time of one step and one save. To go on, submit the same command again.
# --requeue lets Slurm start the job again after a preemption or a lost node. The run then resumes by itself.
set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 NNODES=$SLURM_NNODES
# Each node compiles kernels into its own disk, since Triton's cache is not safe on a shared one.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-/tmp/triton-$UID}
exec srun --kill-on-bad-exit=1 bash -c 'NODE_RANK=$SLURM_NODEID exec python -m mmsp.train "$@"' mmsp "$@"
