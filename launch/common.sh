# shellcheck shell=bash
# Variables and functions that the launch scripts share.

launch_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
dry_run=false

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

# Prints the comment at the top of the script.
print_usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# parse_integer MINIMUM --option=VALUE: prints VALUE, or exits if it is not an integer of at least MINIMUM.
parse_integer() {
  [[ ${2#*=} =~ ^(0|[1-9][0-9]{0,5})$ && ${2#*=} -ge $1 ]] || exit_with_error "$2: expected an integer of at least $1"
  echo "${2#*=}"
}

# Prints one line that a POSIX shell splits into exactly these arguments.
quote_arguments() {
  local word line="" apostrophe="'" escaped="'\\''"
  for word; do
    [[ $word =~ ^[a-zA-Z0-9_./:=@,+-]+$ ]] || word="'${word//$apostrophe/$escaped}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

# Runs the command, or only prints it with --dry-run.
run_or_print() {
  if $dry_run; then quote_arguments "$@"; else "$@"; fi
}

# Prints the Python interpreter for training: $PYTHON, or else the one in this checkout's .venv.
find_python() {
  local python=${PYTHON:-${launch_directory%/*}/.venv/bin/python}
  command -v "$python" || exit_with_error "$python does not exist: run 'make install', or set PYTHON"
}
