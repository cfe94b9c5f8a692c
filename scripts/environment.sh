# Sourced by demo.sh and test.sh: makes .venv in the checkout, installs the extra named in $1
# into it, and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$root/.venv/bin:$PATH"
python -m pip install --quiet --no-compile --editable ".[$1]"
