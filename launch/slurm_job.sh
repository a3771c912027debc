#!/usr/bin/env bash
# The job that slurm.sh submits: slurm_job.sh MAX_RESTARTS COMMAND...
# Slurm runs a copy of this file from its spool directory, so it cannot source common.sh.
#SBATCH --job-name=refseg
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

# The trainer's message for invalid input, after srun's task label or a progress bar. A restart would not fix it.
USER_ERROR_PATTERN=$'(^ *[0-9]+: |\r)error: '

max_restarts=$1
shift
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export JAX_COORDINATOR_ADDRESS="${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))"
export JAX_NUM_PROCESSES=$SLURM_JOB_NUM_NODES
# GPUs can also come from the cluster's defaults, which slurm.sh does not see.
[[ -z ${SLURM_JOB_GPUS:-} ]] || export REFSEG_REQUIRE_ACCELERATOR=1

# The warning before the time limit goes to the tasks only. If this shell gets SIGTERM, the job was cancelled or
# preempted, and Slurm decides whether to requeue it.
terminated_by_slurm=false
trap 'terminated_by_slurm=true' TERM
user_error_file=$(mktemp)
trap 'rm -f "$user_error_file"' EXIT

# When one task exits, srun must not kill another that is still saving. It returns when all tasks have exited.
exit_code=0
# shellcheck disable=SC2016 # each task expands its own SLURM_PROCID
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --export=ALL --label --kill-on-bad-exit=0 --wait=600 \
  bash -c 'JAX_PROCESS_ID=$SLURM_PROCID PYTHONUNBUFFERED=1 exec "$@"' task "$@" 2>&1 | (
  trap '' TERM
  while IFS= read -r line || [[ -n $line ]]; do
    printf '%s\n' "$line"
    if [[ $line =~ $USER_ERROR_PATTERN ]]; then echo >>"$user_error_file"; fi
  done
) || exit_code=$?

if ((exit_code == 0)) || $terminated_by_slurm || [[ -s $user_error_file ]]; then
  exit "$exit_code"
elif ((${SLURM_RESTART_COUNT:-0} >= max_restarts)); then
  echo "Training stopped with exit code $exit_code, and the limit of $max_restarts restarts is reached." \
    "Submit the job again to resume." >&2
  exit "$exit_code"
fi
echo "Training stopped with exit code $exit_code. Requeuing the job." >&2
scontrol requeue "$SLURM_JOB_ID"
