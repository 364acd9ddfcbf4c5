# Rectified flow, trained mostly at middle noise levels.
schedule: straight
target: flow
times: logit-normal
stratified: true
sampler: dpm++
sampling_steps: 20
