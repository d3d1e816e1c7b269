#!/usr/bin/env bash
# Usage: ./setup.sh [COMMAND...]
# Makes .venv if it is missing or stale, then runs COMMAND in it. PYTHON names the interpreter to build it from.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

find_python() {
  for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
    [ -z "${PYTHON:-}" ] || break
  done
  echo "error: Python 3.11 or newer is needed. Install it, or point PYTHON at it." >&2
  return 1
}

has_gpu=no
if [ "$(uname)" = Linux ] && nvidia-smi -L >/dev/null 2>&1; then has_gpu=yes; fi

# The folder is part of the stamp because a virtual environment does not survive a move.
stamp="$root gpu=$has_gpu $(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)"

is_current() { [ -x "$venv/bin/python" ] && [ "$(cat "$venv/stamp" 2>/dev/null)" = "$stamp" ]; }

install() {
  local python
  python=$(find_python)
  echo "Setting up $venv; this takes a few minutes, once."
  # An environment that is only out of date keeps what its user added to it.
  if ! { [ -x "$venv/bin/python" ] && grep -qsF "$root gpu=" "$venv/stamp"; }; then "$python" -m venv --clear "$venv"; fi
  local pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
  grep -v '^libtpu==' "$root/requirements.txt" >"$venv/required.txt"
  grep '^libtpu==' "$root/requirements.txt" >"$venv/tpu.txt"
  "${pip[@]}" --no-deps --requirement "$venv/required.txt"
  # Only TPUs need it, so an index that lacks it must not stop the rest.
  if ! "${pip[@]}" --no-deps --requirement "$venv/tpu.txt"; then
    echo "warning: libtpu was not installed. All works but running on TPUs and compiling for them, whose tests skip."
    echo "To add it later: $venv/bin/pip install --requirement $venv/tpu.txt"
  fi
  if [ $has_gpu = yes ]; then "${pip[@]}" --constraint "$root/requirements.txt" 'jax[cuda]'; fi
  "${pip[@]}" --no-deps --editable "$root"
  "$venv/bin/python" -m compileall -q "$root/MaxText"
  echo "$stamp" >"$venv/stamp"
}

if ! is_current; then
  (
    # Commands started together must not build the same environment twice over.
    if command -v flock >/dev/null; then flock 9; fi
    is_current || install
  ) 9>"$venv.lock" >&2
fi

if [ $# -gt 0 ]; then
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
  exec "$@"
fi
