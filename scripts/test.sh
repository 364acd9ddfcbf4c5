#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy
lint-imports
shellcheck scripts/*.sh scripts/*.slurm .ci/run
pytest --numprocesses 2 "$@"
