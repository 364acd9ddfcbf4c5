#!/usr/bin/env bash
# Install, train on phantoms and sample. Run it again to resume. Arguments are config overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh

# An atlas of 40 labelled phantoms, and the network that paints it.
phantoms=(data.phantoms=40 'data.shape=[16,48,64]' condition=joint)
.venv/bin/unet3d train experiment=atlas-quick "${phantoms[@]}" train.steps=2000 run.dir=runs/demo "$@"
.venv/bin/unet3d sample runs/demo --count 6 --out runs/demo/generated --overwrite
