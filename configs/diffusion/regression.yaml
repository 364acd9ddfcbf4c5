# @package _global_
# No diffusion: the same network predicts the volume from its condition, in one pass.
diffusion:
  schedule: cosine
  target: clean
  shift: 1.0
  times: last
  sampling_steps: 1
condition:
  drop_probability: 0.0
