#!/usr/bin/env bash
# Install, train on phantoms and sample. Run it again to resume. Arguments are config overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh

# A base model at 8x32x48, and a stage that doubles its resolution.
cascade=('data.shape=[16,64,96]' 'cascade.factors=[[2,2,2]]' 'cascade.steps=[1200]')
.venv/bin/unet3d train experiment=quick train.steps=500 "${cascade[@]}" run.dir=runs/demo "$@"
.venv/bin/unet3d sample runs/demo --count 6 --out runs/demo/generated --overwrite
