#!/usr/bin/env bash
# The commands that tpu.sh runs on each worker: tpu_worker.sh COMMAND [ARGUMENTS]
# The trainer is detached from the SSH connection, and holds a lock on the file `lock` until it exits.
set -euo pipefail

is_running() {
  ! flock --shared --nonblock lock true
}

# Prints the last lines of the log, each preceded by a newline. A progress bar ends its lines with carriage returns.
print_log_tail() {
  echo
  tail -c 20000 log | tr '\r' '\n' | tail -n 30
}

# install CODE_ID. The VM image's Python may be too old, so uv downloads one.
command_install() {
  [[ $(cat installed 2>/dev/null) != "$1" ]] || return 0
  rm -rf installed code
  mkdir code
  tar -xzf ../refseg-jax.tar.gz -C code
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target tools uv
  tools/bin/uv venv --quiet --clear --python "$(cat code/.python-version)" venv
  tools/bin/uv pip install --quiet --python venv --constraint code/constraints.txt --editable './code[tpu,gcs]'
  echo "$1" >installed
}

# start JOB_ID ARGUMENTS...
command_start() {
  exec 9>lock
  if ! flock --wait 5 9; then
    [[ $(cat job) == "$1" ]]
    return
  fi
  echo "$1" >job
  shift
  rm -f pid status stopped
  [[ ! -e log ]] || mv log log.previous
  [[ ${JAX_PLATFORMS:-} == cpu ]] || export REFSEG_REQUIRE_ACCELERATOR=1
  # The last command kills any data worker that a crash has left behind.
  # shellcheck disable=SC2016
  PYTHONUNBUFFERED=1 setsid bash -c 'cd code; "$@" & echo $! >../pid; wait $!; echo $? >../status; kill -KILL 0' \
    trainer "$PWD/venv/bin/python" -m refseg_jax.main --distributed "$@" </dev/null >log 2>&1 &
  until [[ -s pid ]]; do sleep 0.1; done
}

# status JOB_ID: prints running, finished, stopped, user_error (invalid input), failed, or busy (with another job).
command_status() {
  local state=failed
  if is_running; then
    if [[ $(cat job) == "$1" ]]; then state=running; else state=busy; fi
  elif [[ -e stopped || $(cat job 2>/dev/null) != "$1" ]]; then
    state=stopped
  elif [[ $(cat status 2>/dev/null) == 0 ]]; then
    state=finished
  elif [[ $(print_log_tail) == *$'\n'"error: "* ]]; then
    state=user_error
  fi
  echo "state: $state"
}

# Sends SIGTERM to the trainer and waits until it exits. It is killed if saving takes over five minutes.
command_terminate() {
  is_running || return 0
  kill -TERM "$(cat pid)" 2>/dev/null || true
  flock --wait 300 lock true || kill -KILL "$(cat pid)"
  flock --wait 60 lock true
}

# Terminates the trainer, and marks the job as stopped so that a monitoring tpu.sh does not restart it.
command_stop() {
  touch stopped
  command_terminate
}

command_logs() {
  [[ ! -e log ]] || print_log_tail | sed -n "s/^./$HOSTNAME: &/p"
}

mkdir -p refseg-jax
cd refseg-jax
"command_$1" "${@:2}"
