# @package _global_
# Proposed by `unet3d audit`. Sized for a CPU; pass --memory to size it for a card.
defaults:
  - quick # the recipe
  - _self_
  - override /data: folder

format_version: 1

data:
  root: "/tmp/release/cohort"
  # Depth, height, width. With a spacing (mm), the middle of each scan is cropped or padded to the
  # shape. With `spacing: null`, each scan is resized whole.
  shape: [4, 8, 8]
  spacing: [24.0, 32.0, 48.0]
  # An axis whose spacing is within this share of that one is cropped, and not interpolated.
  spacing_tolerance: 0.05
  # Values outside it are clipped.
  window: [-1000, 700]
  intensity:
    _target_: "unet3d.StretchedScale"
    centre: -17
    width: 166
  # Set flip_probability to 0 where left and right differ, as in the chest and abdomen.
  augment:
    flip_probability: 0.5
    zoom_probability: 0.0
    zoom_range: [0.9, 1.1]
    tell_model: true
    affine_probability: 0.0

# The strategy is voxels: they give the truest texture. See docs/large-volumes.md.
space:
  name: voxel

model:
  # A level is 2D while slices are at least twice as thick as pixels.
  block_out_channels: [16, 32]
  down_block_types: [DownBlock3D, DownBlock3D]
  up_block_types: [UpBlock3D, UpBlock3D]

train:
  batch_size: 4 # for each process
  steps: 1000
  warmup_steps: 30
  checkpoint_every: 250
  validate_every: 250
  validation_cases: 8
  preview_every: 500
  preview_count: 4
  quality_samples: 8 # scored at each validation, to choose the best

hardware:
  threads: 1 # `accelerate launch` alone would use one.
