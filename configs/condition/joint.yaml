# @package _global_
# A scan and its label map together.
condition:
  name: joint
data:
  augment:
    tell_model: true # Or flips would swap left and right labels in half of the samples.
