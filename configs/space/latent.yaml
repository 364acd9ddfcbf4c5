# @package _global_
# A frozen autoencoder's latents. Set space.autoencoder.
space:
  name: latent
data:
  augment:
    zoom_probability: 0.0 # Latents are cached, and cannot be zoomed.
