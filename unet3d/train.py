"""`accelerate launch -m unet3d.train [overrides]`, for use outside the checkout."""

import sys

from unet3d.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
