#!/usr/bin/env bash
# Submit a training job to Slurm: one process per node, with all of its GPUs.
#
#   launch/slurm.sh [OPTIONS] [OPTIONS OF sbatch] -- ARGUMENTS OF refseg_jax.main
#
#   --restarts=N   the maximum number of times that the job is requeued (default: 20)
#   --dry-run      print the command without submitting the job
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

max_restarts=20 sbatch_command=(sbatch)
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --restarts=*) max_restarts=$(parse_integer 0 "$1") ;;
    --dry-run) dry_run=true ;;
    -h | --help) print_usage && exit ;;
    *) sbatch_command+=("$1") ;;
  esac
  case $1 in
    --gpus* | -G* | --gres=*gpu* | gpu:*) export REFSEG_REQUIRE_ACCELERATOR=1 ;;
  esac
  shift
done
(($# > 1)) || exit_with_error "pass the trainer's arguments after --, as in: -- --config=polyformer_b"
shift

python=$(find_python)
run_or_print "${sbatch_command[@]}" "$launch_directory/slurm_job.sh" "$max_restarts" \
  "$python" -m refseg_jax.main --distributed "$@"
