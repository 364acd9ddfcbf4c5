# The middle 320 x 360 x 360 mm of each scan.
shape: [80, 144, 144]
spacing: [4.0, 2.5, 2.5]
window: [-1024, 1000]
augment:
  flip_probability: 0.0 # A mirrored chest has its heart on the right.
