# @package _global_
# Thin slices from thick ones, learnt from a plain folder. See docs/editing.md.
defaults: [translate, _self_]

data:
  intensity:
    _target_: unet3d.IntensityScale # The scan is degraded on a linear scale.
diffusion:
  shift: 1.0 # It learns a small difference, which has no layout to hide.
condition:
  _target_: unet3d.ThickSlices
  thickness: 4 # of a thick slice, in thin ones
