#!/usr/bin/env bash
# Install, train on phantoms and sample. Run it again to resume. Arguments are config overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh

.venv/bin/unet3d train experiment=demo run.dir=runs/demo "$@"
.venv/bin/unet3d sample runs/demo --count 6 --out runs/demo/generated --overwrite
