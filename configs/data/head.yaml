# The middle 160 x 240 x 240 mm of each scan. Grey and white matter are 10 HU apart, so the window
# is narrow: air and bone saturate. Use [-1000, 2000] to model the skull.
shape: [40, 192, 192]
spacing: [4.0, 1.25, 1.25]
window: [-100, 200]
