# Predict the clean volume on a cosine schedule. A small model learns anatomy much sooner.
schedule: cosine
target: clean
sampler: ddpm
sampling_steps: 50
