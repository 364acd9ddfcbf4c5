# TITAN RTX and other Turing cards: fp16, and no peer-to-peer copies.
device: cuda
precision: fp16
transport: shm
