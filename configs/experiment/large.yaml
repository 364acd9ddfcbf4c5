# @package _global_
# 128x512x512 on a 24 GB card. Run it with train.part=autoencoder, then with space.autoencoder=RUN.
defaults:
  - prostate-fast
  - _self_
  - override /data: folder
  - override /model: large
  - override /space: latent

data:
  shape: [128, 512, 512]
  intensity:
    _target_: unet3d.IntensityScale # As an autoencoder from elsewhere expects it.
train:
  steps: 50000 # Not epochs, since the autoencoder needs them too. Copying stops the model sooner.
  epochs: null
  batch_size: 1
  warmup_steps: 500
  validate_every: 600
  validation_cases: 8
  preview_every: 5000
  preview_count: 2
