#!/usr/bin/env bash
# One trainer process a node. After a pre-emption or the time limit, the job queues again and resumes.
# From the checkout:   sbatch --nodes=2 launch/train.sbatch --config configs/codescout_14b.yaml run_dir=/shared/run
#SBATCH --job-name=codescout
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail

export PYTHON=${PYTHON:-.venv/bin/python}
export JAX_NUM_PROCESSES=$SLURM_JOB_NUM_NODES
export JAX_COORDINATOR_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 10000))

srun --kill-on-bad-exit=0 --wait=900 bash -c 'JAX_PROCESS_ID=$SLURM_PROCID exec "$PYTHON" launch/train.py "$@"' train "$@" &
step=$!

# SIGTERM makes the trainer save and exit. Slurm sends it on pre-emption, and then queues the job again by itself.
out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1
trap : TERM
while wait $step; status=$?; kill -0 $step 2>/dev/null; do :; done # a signal ends the wait, not the step

if [ -n "$out_of_time" ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
