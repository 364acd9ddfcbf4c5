# Predict the clean volume on a cosine schedule. Learns anatomy and masks soonest.
schedule: cosine
target: clean
stratified: true
sampler: ddpm
sampling_steps: 20
