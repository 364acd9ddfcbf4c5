# @package _global_
# A clean scan from a noisy one, learnt from a plain folder. See docs/editing.md.
defaults: [translate, _self_]

data:
  intensity:
    _target_: unet3d.IntensityScale # The scan is degraded on a linear scale.
diffusion:
  shift: 1.0 # It learns a small difference, which has no layout to hide.
condition:
  _target_: unet3d.NoisyScan
  noise: 40 # its standard deviation, in the scans' unit
