# CUDA if there is a card, at the lowest precision that it runs natively.
device: auto
precision: auto
