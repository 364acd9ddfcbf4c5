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
stamp=".venv/.installed-$extras-$(cat pyproject.toml constraints.txt | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing into .venv. The first time takes a few minutes." >&2
  # torch goes first, so that no other package picks its build.
  .venv/bin/pip install --quiet "$(grep '^torch==' constraints.txt)"
  .venv/bin/pip install --quiet --constraint constraints.txt --editable ".${extras:+[$extras]}"
  touch "$stamp"
fi
