# The classic recipe: predict the noise on a linear schedule, and sample in 1,000 steps.
schedule: linear
target: noise
sampler: ddpm
sampling_steps: 1000
