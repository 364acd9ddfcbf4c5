"""`unet3d reading`: make a study, and work out its result."""
