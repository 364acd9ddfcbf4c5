# The winner of docs/recipes.md: predict the velocity on a cosine schedule, and sample in 20 steps.
schedule: cosine
target: v
shift: null
stratified: true
sampler: ddpm
sampling_steps: 20
