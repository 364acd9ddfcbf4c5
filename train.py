"""`accelerate launch train.py [overrides]`. See `python train.py --help`."""

import sys

from unet3d.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
