#!/usr/bin/env bash
# Install the tested versions into .venv. Arguments name extras, as in `scripts/install.sh dev`.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "unet3d needs Python 3.11 or newer. Name one, as in: PYTHON=python3.11 $0" >&2
    exit 2
  fi
  "$python" -m venv .venv
fi

extras=$(IFS=,; echo "$*")
# The build of torch that runs on this machine's driver and cards.
torch=$(.venv/bin/python -m unet3d.checks.doctor.builds)
sum=$(cat pyproject.toml constraints.txt - <<<"$torch" | cksum | cut -d' ' -f1)
stamp=".venv/.installed-$extras-$sum"
if [ ! -e "$stamp" ]; then
  echo "Installing into .venv, with ${torch%% *}. The first time takes a few minutes." >&2
  # torch goes first, so that no other package picks its build.
  while read -ra arguments; do
    .venv/bin/pip install --quiet "${arguments[@]}" </dev/null
  done <<<"$torch"
  .venv/bin/pip install --quiet --constraint constraints.txt --editable ".${extras:+[$extras]}"
  touch "$stamp"
fi
