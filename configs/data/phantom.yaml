# Procedural pelvic phantoms, for trying things out.
phantoms: 128
shape: [8, 32, 48]
