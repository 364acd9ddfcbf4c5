# Predict the velocity on a cosine schedule: keeps fine texture, and samples in few steps.
schedule: cosine
target: v
sampler: ddpm
sampling_steps: 50
