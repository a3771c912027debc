#!/usr/bin/env bash
# Train on a Cloud TPU slice, from any machine that has gcloud.
#
#   launch/tpu.sh COMMAND NAME --zone=ZONE [OPTIONS] [-- ARGUMENTS OF refseg_jax.main]
#
#   setup    create the TPU if it does not exist, and install this checkout on its workers
#   run      set up, then train on all workers, and restart after a preemption or crash
#   logs     print the end of each worker's log
#   stop     make the trainer save a checkpoint and exit
#   delete   delete the TPU, which is billed until then
#
#   --project=PROJECT   default: gcloud's
#   --restarts=N        the maximum number of restarts of `run` (default: 20)
#   --dry-run           print the commands without running them
#
# Other options go to `gcloud compute tpus queued-resources create`, as in
# --accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite --spot. Without any, the TPU must exist.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

UPLOADED_PATHS=(pyproject.toml setup.py README.md LICENSE .python-version constraints.txt refseg_jax configs data_prep)
POLL_INTERVAL_SECONDS=60
MAX_FAILED_POLLS=30

log_message() {
  echo "$(date '+%F %T') $*" >&2
}

run_gcloud_tpus() {
  run_or_print gcloud compute tpus "$@" "${location_options[@]}"
}

# gcloud repeats a command whose connection drops, so every command of tpu_worker.sh is idempotent.
run_on_workers() {
  run_gcloud_tpus tpu-vm ssh "$tpu_name" --worker=all \
    --ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=20 \
    "--command=$(quote_arguments bash tpu_worker.sh "$@")" </dev/null
}

# Prints the state of the queued resource, or nothing if it does not exist.
get_tpu_state() {
  run_gcloud_tpus queued-resources list '--format=value(name.basename(),state.state)' |
    awk -v name="$tpu_name" '$1 == name {print $2}'
}

delete_tpu() {
  run_gcloud_tpus queued-resources delete "$tpu_name" --force --quiet
}

create_tpu() {
  run_gcloud_tpus queued-resources create "$tpu_name" "--node-id=$tpu_name" "${create_options[@]}"
}

wait_for_tpu() {
  local state logged_state="" was_requested=false
  if $dry_run; then
    ((${#create_options[@]} == 0)) || create_tpu
    return
  fi
  while true; do
    if ! state=$(get_tpu_state); then
      $was_active || $was_requested || exit_with_error "gcloud could not list the TPUs"
      state=UNKNOWN # gcloud succeeded earlier, so assume a temporary network failure
    fi
    [[ $state == "$logged_state" ]] || log_message "$tpu_name is ${state:-absent}"
    logged_state=$state
    case $state in
      ACTIVE) return ;;
      "")
        ((${#create_options[@]})) || return 0 # the TPU may have been created without a queued resource
        if $was_active || $was_requested; then exit_with_error "$tpu_name was deleted, so it is not created again"; fi
        create_tpu
        was_requested=true
        ;;
      SUSPENDED | FAILED) # a preempted TPU cannot be started, only replaced
        ((${#create_options[@]})) ||
          exit_with_error "$tpu_name is $state: to replace it, pass --accelerator-type and --runtime-version"
        if $was_requested && [[ $state == FAILED ]]; then
          exit_with_error "the request failed: see 'gcloud compute tpus queued-resources describe $tpu_name'"
        fi
        delete_tpu
        create_tpu
        was_requested=true
        ;;
    esac
    sleep "$POLL_INTERVAL_SECONDS"
  done
}

# Sets `temporary_directory`, `code_id` and `job_id`.
# The code is archived once, so that a restart runs the same code even if the checkout has changed.
create_archive() {
  temporary_directory=$(mktemp -d)
  trap 'rm -rf "$temporary_directory"' EXIT
  cp "$launch_directory/tpu_worker.sh" "$temporary_directory"
  tar -czf "$temporary_directory/refseg-jax.tar.gz" -C "$launch_directory/.." --exclude=__pycache__ \
    "${UPLOADED_PATHS[@]}"
  code_id=$(tar -xOzf "$temporary_directory/refseg-jax.tar.gz" | cksum | tr ' ' -)
  job_id=$(quote_arguments "$code_id" "$@" | cksum | tr ' ' -)
}

# Prints the distinct states of the workers; tpu_worker.sh lists them.
get_worker_states() {
  run_on_workers status "$job_id" 2>"$temporary_directory/errors" | sed -n 's/^state: //p' | sort -u | xargs
}

# Copies the code to the workers, and sets `states`. Exits if they are running another job.
upload_code() {
  run_gcloud_tpus tpu-vm scp "$temporary_directory/tpu_worker.sh" "$temporary_directory/refseg-jax.tar.gz" \
    "$tpu_name:" --worker=all || return
  states=$(get_worker_states) || { cat "$temporary_directory/errors" >&2 && return 1; }
  [[ $states != *busy* ]] ||
    exit_with_error "$tpu_name is training with other code or arguments: stop that job with 'launch/tpu.sh stop'"
}

start_training() {
  upload_code || return
  [[ $states != running ]] || return 0
  run_on_workers terminate && run_on_workers install "$code_id" && run_on_workers start "$job_id" "$@"
}

is_preempted() {
  local state
  state=$(get_tpu_state) && [[ -n $state && $state != ACTIVE ]]
}

# Polls the workers. Returns if the training must be restarted, and exits otherwise.
monitor_training() {
  local failed_polls=0
  log_message "training on $tpu_name; Ctrl-C leaves it running, and the same command resumes monitoring"
  while sleep "$POLL_INTERVAL_SECONDS"; do
    if ! states=$(get_worker_states); then
      if is_preempted; then return; fi
      ((++failed_polls < MAX_FAILED_POLLS)) ||
        exit_with_error "$tpu_name's workers do not respond: $(tail -n 5 "$temporary_directory/errors")"
      continue
    fi
    failed_polls=0
    case $states in
      finished) log_message "finished; $tpu_name is billed until you run 'launch/tpu.sh delete'" && exit ;;
      *stopped* | *busy*) log_message "the training was stopped by another command" && exit 143 ;;
      *user_error* | *failed*)
        if run_on_workers terminate && run_on_workers logs; then states+=$(get_worker_states || true); fi
        [[ $states != *user_error* ]] ||
          exit_with_error "a restart would not fix the trainer's error; $tpu_name is still billed"
        return
        ;;
    esac
  done
}

check_arguments() {
  local argument previous="" workdir=""
  for argument; do
    case $previous in --config | --workdir) argument=$previous=$argument ;; esac
    case $argument in
      --workdir=*) workdir=${argument#*=} ;;
      --config=configs/*) ;;
      --config=*.py)
        exit_with_error "$argument is not uploaded to the workers: put the file in configs/, and write configs/FILE.py"
        ;;
    esac
    previous=$argument
  done
  [[ $workdir == gs://* ]] ||
    exit_with_error "pass --workdir=gs://BUCKET/DIRECTORY after --: a worker's disk is not persistent"
}

train_with_restarts() {
  local attempt
  check_arguments "$@"
  create_archive "$@"
  for ((attempt = 0; attempt <= max_restarts; attempt++)); do
    ((attempt == 0)) || log_message "restart $attempt of $max_restarts"
    wait_for_tpu
    was_active=true
    if start_training "$@"; then
      if $dry_run; then exit; fi
      monitor_training
    elif ((attempt == 0)) && ! is_preempted; then
      exit_with_error "the training could not be started on $tpu_name"
    else
      sleep "$POLL_INTERVAL_SECONDS" # workers become unreachable some time before the TPU's state changes
    fi
  done
  exit_with_error "the limit of $max_restarts restarts is reached; $tpu_name is billed until you delete it"
}

positional_arguments=() location_options=() create_options=() max_restarts=20 was_active=false
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --zone=* | --project=*) location_options+=("$1") ;;
    --restarts=*) max_restarts=$(parse_integer 0 "$1") ;;
    --dry-run) dry_run=true ;;
    -h | --help) print_usage && exit ;;
    --*) create_options+=("$1") ;;
    *) positional_arguments+=("$1") ;;
  esac
  shift
done
(($# == 0)) || shift
((${#positional_arguments[@]} == 2)) ||
  exit_with_error "pass a command and the TPU's name, and write options as --NAME=VALUE; see --help"
[[ ${location_options[*]-} == *--zone=* ]] || exit_with_error "--zone=ZONE is required"
tpu_name=${positional_arguments[1]}
$dry_run || command -v gcloud >/dev/null || exit_with_error "gcloud is not installed"

case ${positional_arguments[0]} in
  setup)
    create_archive
    wait_for_tpu
    upload_code
    run_on_workers install "$code_id"
    ;;
  run) train_with_restarts "$@" ;;
  logs | stop) run_on_workers "${positional_arguments[0]}" ;;
  delete) delete_tpu ;;
  *) exit_with_error "unknown command ${positional_arguments[0]}: choose setup, run, logs, stop or delete" ;;
esac
