# Predict the clean volume on a cosine schedule. Learns anatomy and masks soonest.
schedule: cosine
target: clean
shift: null
stratified: true
sampler: ddpm
sampling_steps: 20
