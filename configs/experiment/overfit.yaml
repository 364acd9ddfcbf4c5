# @package _global_
# Learn one scan by heart, in minutes. If the samples do not show it, the set-up is at fault.
defaults: [demo, _self_]

data:
  limit: 1
  augment:
    flip_probability: 0.0
    zoom_probability: 0.0
train:
  steps: 400
  batch_size: 2
  stop_early: false
