# The middle 240 x 384 x 384 mm of each scan.
shape: [48, 192, 192]
spacing: [5.0, 2.0, 2.0]
window: [-1000, 1000]
augment:
  flip_probability: 0.0 # A mirrored abdomen has its liver on the left.
