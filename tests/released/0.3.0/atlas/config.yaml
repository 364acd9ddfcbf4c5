format_version: 1
seed: 0
run:
  dir: atlas
  wandb_project: null
data:
  root: /tmp/release/crowd
  phantoms: 0
  modality: ct
  channels: null
  source_modality: null
  shape:
  - 4
  - 8
  - 8
  spacing: null
  spacing_tolerance: 0.0
  pooling:
  - 1
  - 1
  - 1
  patch:
  - 16
  - 16
  - 16
  window:
  - -1000.0
  - 1000.0
  crop: null
  crop_margin: 10.0
  labels: null
  label_names: null
  hu_slope: 1.0
  hu_intercept: 0.0
  check_hu: true
  trust: auto
  mask_alignment: auto
  on_error: stop
  include_samples: false
  validation_fraction: 0.0
  split_seed: null
  fold: null
  limit: null
  cache_dir: null
  augment:
    flip_probability: 0.5
    zoom_probability: 0.0
    zoom_range:
    - 0.9
    - 1.1
    tell_model: true
    affine_probability: 0.0
  intensity:
    _target_: unet3d.StretchedScale
    air_margin: 0.1
model:
  _target_: unet3d.StageNetwork
  block_out_channels:
  - 16
  - 16
  - 32
  - 64
  down_block_types:
  - DownBlock2D
  - DownBlock3D
  - DownBlock3D
  - DownBlock3D
  up_block_types:
  - UpBlock3D
  - UpBlock3D
  - UpBlock2D
  - UpBlock2D
  layers_per_block: 1
  norm_num_groups: 4
  dropout: 0.0
  attention_head_dim: 64
  planar_kernels: true
  zero_init: false
  input_skip: false
  factors:
  - 2
  - 2
  - 2
  widths:
  - 2
  - 2
  coarse_blocks: 1
diffusion:
  timesteps: 1000
  schedule: cosine
  target: v
  zero_terminal_snr: false
  shift: 0.4
  times: logit-normal
  stratified: true
  min_snr: null
  sampler: dpm++
  sampling_steps: 2
  step_placement: karras
  autoguidance: 1.0
loss:
  _target_: unet3d.SquaredError
space:
  name: voxel
  factors:
  - 2
  - 2
  - 2
  detail_gain: 2.0
  autoencoder: null
  monai_range:
  - 0.0
  - 1.0
  tile: 32
autoencoder:
  factors:
  - 4
  - 4
  - 4
  widths:
  - 64
  - 128
  latent_channels: 4
  layers_per_block: 1
  patch:
  - 64
  - 128
  - 128
  edge_weight: 1.0
  kl_weight: 0.0001
condition:
  _target_: null
  name: joint
  drop_probability: 0.0
  guidance: 1.0
  regions: random
  label_head: true
atlas:
  enabled: true
  numbers: []
cascade:
  factors: []
  steps:
  - 6000
  minutes: null
  widths:
  - 16
  - 32
  blocks: 2
  patch:
  - 8
  - 8
  - 8
  batch_size: 4
  lr: 0.008
  sampling_steps: 10
  coarse: null
train:
  part: diffusion
  steps: 2
  epochs: null
  minutes: null
  batch_size: 4
  accumulation: 1
  optimizer: muon
  lr: 0.008
  lr_schedule: cosine
  lr_scaling: none
  warmup_steps: 100
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.01
  max_grad_norm: 1.0
  ema_decay: 0.9999
  init_from: null
  freeze: []
  checkpoint_every: 2000
  keep_checkpoints: 3
  validate_every: 2000
  validation_cases: 8
  quality_samples: 4
  stop_early: true
  preview_every: 0
  preview_count: 2
  preview_steps: 2
  max_skipped_steps: 25
hardware:
  device: cpu
  precision: auto
  fused: true
  compile: false
  gradient_checkpointing: false
  checkpoint_levels: null
  compress_gradients: null
  sharding: none
  cpu_offload: false
  check_memory: true
  workers: null
  threads: null
  transport: auto
  preflight: true
watchdog:
  enabled: true
  timeout: null
  join_timeout: 60.0
  memory_reserve_gib: null
