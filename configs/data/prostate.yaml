# Pelvic scans that cover about the same region, each resized whole.
shape: [26, 256, 256]
window: [-1000, 1000]
