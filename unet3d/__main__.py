"""`python -m unet3d VERB`, which launchers can start too."""

from unet3d.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
