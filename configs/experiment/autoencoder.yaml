# @package _global_
# A small autoencoder for space=latent, in minutes on a CPU.
defaults: [demo, _self_]

autoencoder:
  factors: [2, 4, 4]
  widths: [16, 32]
  latent_channels: 8
  patch: [8, 32, 32]
train:
  part: autoencoder
  steps: 1000
  batch_size: 2
