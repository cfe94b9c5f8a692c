#!/usr/bin/env bash
# Sets up .venv, then lints, checks types, builds the manual and runs the tests.
# Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts compiles torch anew
ruff check .
ruff format --check .

# These two use one core, so they run beside the tests and report after them.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
(mypy && mkdocs build --strict) >"$log" 2>&1 &
checks=$!
status=0
OMP_NUM_THREADS=1 python -m pytest --quiet --numprocesses auto --maxprocesses 4 "$@" || status=$?
wait "$checks" || status=$?
cat "$log"
exit "$status"
