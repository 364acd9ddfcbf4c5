# Any anatomy: each scan is resized whole.
root: null
spacing: null
