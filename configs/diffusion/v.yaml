# Predict the velocity on a cosine schedule. Learns the texture of real CT soonest.
schedule: cosine
target: v
stratified: true
sampler: ddpm
sampling_steps: 20
