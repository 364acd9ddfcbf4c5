"""A user's scans, masks and sources: read, put on the model's grid, and the sample put back.

`placing.InputPlacer` is the way in. The condition says what kind each input is, and images and
masks are then checked and resampled by the same functions as in training.
"""
