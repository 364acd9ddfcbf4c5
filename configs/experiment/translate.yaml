# @package _global_
# One image into another, such as MR into CT, in minutes on a CPU. See docs/editing.md.
defaults:
  - quick
  - _self_
  - override /condition: image

diffusion:
  shift: 4.0 # Only under much noise must the model read the source.
  sampling_steps: 10
  step_placement: quadratic
  autoguidance: 1.0
condition:
  drop_probability: 0.0
