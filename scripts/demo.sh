#!/usr/bin/env bash
# Sets up .venv and runs the demo. Arguments go to `labelshift demo`.
set -euo pipefail
source "$(dirname "$0")/environment.sh" experiments
labelshift demo "$@"
