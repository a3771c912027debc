#!/usr/bin/env bash
# Train with several processes on this machine.
#
#   launch/local.sh [OPTIONS] -- ARGUMENTS OF refseg_jax.main
#
#   --processes=N     the number of processes (default: 2); process i uses GPU i
#   --cpu-devices=N   use no GPU, and give each process N CPU devices
#   --dry-run         print the commands without running them
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

process_count=2 cpu_device_count=""
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --processes=*) process_count=$(parse_integer 1 "$1") ;;
    --cpu-devices=*) cpu_device_count=$(parse_integer 1 "$1") ;;
    --dry-run) dry_run=true ;;
    -h | --help) print_usage && exit ;;
    *) exit_with_error "unknown option $1: write --NAME=VALUE, and put the trainer's arguments after --" ;;
  esac
  shift
done
(($# > 1)) || exit_with_error "pass the trainer's arguments after --, as in: -- --config=quickstart"
shift

python=$(find_python)
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
pids=()
for ((process_id = 0; process_id < process_count; process_id++)); do
  device_variables=("JAX_LOCAL_DEVICE_IDS=$process_id" REFSEG_REQUIRE_ACCELERATOR=1)
  [[ -z $cpu_device_count ]] || device_variables=(JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$cpu_device_count")
  command=(env "JAX_COORDINATOR_ADDRESS=127.0.0.1:$port" "JAX_NUM_PROCESSES=$process_count"
    "JAX_PROCESS_ID=$process_id" "${device_variables[@]}" "$python" -m refseg_jax.main --distributed "$@")
  if $dry_run; then
    echo "$(quote_arguments "${command[@]}") &"
  else
    "${command[@]}" &
    pids+=($!)
  fi
done
if $dry_run; then exit; fi

# The trainer saves a checkpoint on SIGTERM, so Ctrl-C (SIGINT) is forwarded as SIGTERM too.
trap 'was_interrupted=true; kill -TERM "${pids[@]}" 2>/dev/null || true' INT TERM
first_failure=0
for pid in "${pids[@]}"; do
  was_interrupted=true
  while $was_interrupted; do # a signal makes `wait` return before the process exits
    was_interrupted=false exit_code=0
    wait "$pid" || exit_code=$?
  done
  ((first_failure)) || first_failure=$exit_code
done
exit "$first_failure"
