#!/usr/bin/env bash
# Sets up .venv, then lints, checks types and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test
unset PYTHONDONTWRITEBYTECODE  # or each process that a test starts compiles torch anew
ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 python -m pytest --quiet --numprocesses auto --maxprocesses 4 "$@"
