# Each packaged experiment as baf2047 composed it: demo in full, and the others where they differ.
demo:
  format_version: 1
  seed: 0
  run.dir: null
  run.wandb_project: null
  data.root: null
  data.phantoms: 128
  data.modality: ct
  data.channels: null
  data.source_modality: null
  data.shape: [8, 32, 48]
  data.spacing: null
  data.spacing_tolerance: 0.0
  data.pooling: [1, 1, 1]
  data.patch: null
  data.window: [-1000.0, 1000.0]
  data.crop: null
  data.crop_margin: 10.0
  data.labels: null
  data.label_names: null
  data.hu_slope: 1.0
  data.hu_intercept: 0.0
  data.check_hu: true
  data.trust: auto
  data.mask_alignment: auto
  data.on_error: stop
  data.include_samples: false
  data.validation_fraction: 0.1
  data.split_seed: null
  data.fold: null
  data.limit: null
  data.cache_dir: null
  data.augment.flip_probability: 0.5
  data.augment.zoom_probability: 0.5
  data.augment.zoom_range: [0.9, 1.1]
  data.augment.tell_model: true
  data.augment.affine_probability: 0.0
  data.intensity._target_: unet3d.IntensityScale
  model._target_: unet3d.UNet3DModel
  model.block_out_channels: [32, 32, 48]
  model.down_block_types: [DownBlock3D, DownBlock3D, DownBlock3D]
  model.up_block_types: [UpBlock3D, UpBlock3D, UpBlock3D]
  model.layers_per_block: 1
  model.norm_num_groups: 4
  model.dropout: 0.0
  model.attention_head_dim: 64
  model.planar_kernels: true
  model.zero_init: true
  model.input_skip: true
  diffusion.timesteps: 1000
  diffusion.schedule: cosine
  diffusion.target: clean
  diffusion.zero_terminal_snr: false
  diffusion.shift: null
  diffusion.times: uniform
  diffusion.stratified: true
  diffusion.min_snr: null
  diffusion.sampler: ddpm
  diffusion.sampling_steps: 20
  diffusion.step_placement: quadratic
  diffusion.autoguidance: 1.0
  loss._target_: unet3d.SquaredError
  space.name: wavelet
  space.factors: [2, 2, 2]
  space.detail_gain: 2.0
  space.autoencoder: null
  space.monai_range: [0.0, 1.0]
  space.tile: 32
  autoencoder.factors: [4, 4, 4]
  autoencoder.widths: [64, 128]
  autoencoder.latent_channels: 4
  autoencoder.layers_per_block: 1
  autoencoder.patch: [64, 128, 128]
  autoencoder.edge_weight: 1.0
  autoencoder.kl_weight: 0.0001
  condition._target_: null
  condition.name: none
  condition.drop_probability: 0.1
  condition.guidance: 1.0
  condition.regions: random
  condition.label_head: false
  cascade.factors: []
  cascade.steps: [6000]
  cascade.widths: [16, 32]
  cascade.blocks: 2
  cascade.patch: [8, 8, 8]
  cascade.batch_size: 4
  cascade.lr: 0.008
  cascade.sampling_steps: 10
  cascade.coarse: null
  train.part: diffusion
  train.steps: 1600
  train.epochs: null
  train.batch_size: 4
  train.accumulation: 1
  train.optimizer: muon
  train.lr: 0.004
  train.lr_schedule: cosine
  train.lr_scaling: none
  train.warmup_steps: 30
  train.betas: [0.9, 0.99]
  train.weight_decay: 0.01
  train.max_grad_norm: 1.0
  train.ema_decay: 0.9999
  train.init_from: null
  train.freeze: []
  train.checkpoint_every: 400
  train.keep_checkpoints: 3
  train.validate_every: 400
  train.validation_cases: 8
  train.quality_samples: 0
  train.preview_every: 400
  train.preview_count: 4
  train.preview_steps: 10
  train.max_skipped_steps: 25
  hardware.device: auto
  hardware.precision: auto
  hardware.fused: true
  hardware.compile: false
  hardware.gradient_checkpointing: false
  hardware.checkpoint_levels: null
  hardware.compress_gradients: null
  hardware.sharding: none
  hardware.cpu_offload: false
  hardware.check_memory: true
  hardware.workers: null
  hardware.threads: null
  hardware.transport: auto
  hardware.preflight: true
  watchdog.enabled: true
  watchdog.timeout: null
  watchdog.join_timeout: 60.0
  watchdog.memory_reserve_gib: null
autoencoder:
  autoencoder.factors: [2, 4, 4]
  autoencoder.widths: [16, 32]
  autoencoder.latent_channels: 8
  autoencoder.patch: [8, 32, 32]
  train.part: autoencoder
  train.steps: 1000
  train.batch_size: 2
cascade:
  data.phantoms: 0
  data.shape: [26, 256, 256]
  data.augment.zoom_probability: 0.0
  data.intensity._target_: unet3d.StretchedScale
  model.block_out_channels: [32, 64, 128, 256]
  model.down_block_types: [DownBlock3D, DownBlock3D, DownBlock3D, AttnDownBlock3D]
  model.up_block_types: [AttnUpBlock3D, UpBlock3D, UpBlock3D, UpBlock3D]
  diffusion.target: v
  diffusion.sampler: dpm++
  diffusion.step_placement: karras
  diffusion.autoguidance: 2.0
  space.name: voxel
  condition.label_head: true
  cascade.factors:
  - [1, 2, 2]
  - [1, 2, 2]
  cascade.steps: [20000]
  cascade.widths: [32, 96]
  cascade.blocks: 4
  cascade.patch: [12, 24, 24]
  cascade.batch_size: 16
  cascade.lr: 0.002
  train.steps: 20000
  train.batch_size: 8
  train.lr: 0.001
  train.warmup_steps: 200
  train.checkpoint_every: 1000
  train.validate_every: 1000
  train.validation_cases: 32
  train.quality_samples: 16
  train.preview_every: 2000
  train.preview_steps: 20
denoise:
  data.augment.zoom_probability: 0.0
  model.block_out_channels: [16, 32, 48]
  diffusion.target: v
  diffusion.shift: 1.0
  diffusion.sampler: dpm++
  diffusion.sampling_steps: 10
  space.name: voxel
  condition._target_: unet3d.NoisyScan
  condition.drop_probability: 0.0
  condition.label_head: true
  condition.with_mask: false
  condition.noise: 40
  train.steps: 1000
  train.checkpoint_every: 250
  train.validate_every: 250
  train.preview_every: 500
full:
  data.phantoms: 0
  data.shape: [26, 256, 256]
  data.augment.zoom_probability: 0.0
  data.intensity._target_: unet3d.StretchedScale
  model.block_out_channels: [32, 64, 64, 128, 256, 512, 512]
  model.down_block_types: [DownBlock3D, DownBlock2D, DownBlock3D, DownBlock2D, DownBlock3D, AttnDownBlock3D,
    DownBlock3D]
  model.up_block_types: [UpBlock3D, AttnUpBlock3D, UpBlock2D, UpBlock3D, UpBlock2D, UpBlock3D, UpBlock3D]
  model.layers_per_block: 2
  model.norm_num_groups: 32
  model.planar_kernels: false
  diffusion.target: v
  diffusion.sampler: dpm++
  diffusion.step_placement: karras
  diffusion.autoguidance: 2.0
  space.name: voxel
  condition.label_head: true
  train.steps: 40000
  train.batch_size: 2
  train.lr: 0.0005
  train.warmup_steps: 500
  train.checkpoint_every: 1000
  train.validate_every: 1000
  train.validation_cases: 32
  train.quality_samples: 16
  train.preview_every: 2000
  train.preview_steps: 20
large:
  data.phantoms: 0
  data.shape: [128, 512, 512]
  data.augment.zoom_probability: 0.0
  model.block_out_channels: [64, 128, 256, 512, 512]
  model.down_block_types: [DownBlock2D, DownBlock3D, DownBlock3D, DownBlock3D, AttnDownBlock3D]
  model.up_block_types: [AttnUpBlock3D, UpBlock3D, UpBlock3D, UpBlock2D, UpBlock3D]
  model.layers_per_block: 2
  model.norm_num_groups: 32
  diffusion.target: v
  space.name: latent
  train.steps: 50000
  train.batch_size: 1
  train.lr: 0.0005
  train.warmup_steps: 500
  train.checkpoint_every: 1000
  train.validate_every: 1000
  train.preview_every: 5000
  train.preview_count: 2
  train.preview_steps: 20
lesions:
  data.phantoms: 0
  data.shape: [48, 192, 192]
  data.spacing: [3.0, 1.0, 1.0]
  data.spacing_tolerance: 0.2
  data.patch: [8, 32, 32]
  data.crop: mask
  data.augment.zoom_probability: 0.0
  data.augment.tell_model: false
  data.intensity._target_: unet3d.StretchedScale
  model._target_: unet3d.StageNetwork
  model.block_out_channels: [16, 16, 32, 64]
  model.down_block_types: [DownBlock2D, DownBlock3D, DownBlock3D, DownBlock3D]
  model.up_block_types: [UpBlock3D, UpBlock3D, UpBlock2D, UpBlock2D]
  model.zero_init: false
  model.input_skip: false
  model.factors: [1, 4, 4]
  model.widths: [16, 48]
  model.coarse_blocks: 3
  diffusion.target: v
  diffusion.shift: 1.0
  diffusion.sampler: dpm++
  diffusion.sampling_steps: 12
  diffusion.step_placement: karras
  space.name: voxel
  condition.name: lesion
  condition.drop_probability: 0.0
  train.steps: 10000
  train.lr: 0.008
  train.warmup_steps: 100
  train.checkpoint_every: 2500
  train.validate_every: 2500
  train.preview_every: 5000
  train.preview_count: 2
  train.preview_steps: 12
overfit: {data.limit: 1, data.augment.flip_probability: 0.0, data.augment.zoom_probability: 0.0, train.steps: 400,
  train.batch_size: 2}
prostate:
  data.phantoms: 0
  data.shape: [26, 256, 256]
  data.augment.tell_model: false
  model.block_out_channels: [32, 64, 64, 128, 256, 512, 512]
  model.down_block_types: [DownBlock3D, DownBlock2D, DownBlock3D, DownBlock2D, DownBlock3D, AttnDownBlock3D,
    DownBlock3D]
  model.up_block_types: [UpBlock3D, AttnUpBlock3D, UpBlock2D, UpBlock3D, UpBlock2D, UpBlock3D, UpBlock3D]
  model.layers_per_block: 2
  model.norm_num_groups: 32
  model.planar_kernels: false
  model.zero_init: false
  model.input_skip: false
  diffusion.schedule: linear
  diffusion.target: noise
  diffusion.shift: 1.0
  diffusion.stratified: false
  diffusion.sampling_steps: 1000
  space.name: voxel
  train.steps: 100000
  train.batch_size: 1
  train.optimizer: adamw
  train.lr: 0.0001
  train.warmup_steps: 1000
  train.betas: [0.9, 0.999]
  train.checkpoint_every: 1000
  train.validate_every: 1000
  train.validation_cases: 32
  train.preview_every: 5000
  train.preview_steps: 50
prostate-fast:
  data.phantoms: 0
  data.shape: [26, 256, 256]
  model.block_out_channels: [64, 64, 128, 256, 512, 512]
  model.down_block_types: [DownBlock2D, DownBlock3D, DownBlock2D, DownBlock3D, AttnDownBlock3D, DownBlock3D]
  model.up_block_types: [UpBlock3D, AttnUpBlock3D, UpBlock2D, UpBlock3D, UpBlock2D, UpBlock3D]
  model.layers_per_block: 2
  model.norm_num_groups: 32
  model.planar_kernels: false
  diffusion.target: v
  train.steps: 20000
  train.batch_size: 2
  train.lr: 0.0005
  train.warmup_steps: 500
  train.checkpoint_every: 1000
  train.validate_every: 1000
  train.validation_cases: 32
  train.preview_every: 2000
  train.preview_steps: 20
quick:
  data.augment.zoom_probability: 0.0
  data.intensity._target_: unet3d.StretchedScale
  model.block_out_channels: [16, 32, 48]
  diffusion.target: v
  diffusion.sampler: dpm++
  diffusion.step_placement: karras
  diffusion.autoguidance: 2.0
  space.name: voxel
  condition.label_head: true
  train.steps: 1000
  train.checkpoint_every: 250
  train.validate_every: 250
  train.quality_samples: 8
  train.preview_every: 500
smoke:
  data.phantoms: 12
  data.shape: [6, 12, 16]
  data.augment.tell_model: false
  model.block_out_channels: [8, 8]
  model.down_block_types: [DownBlock3D, DownBlock2D]
  model.up_block_types: [UpBlock3D, UpBlock2D]
  model.norm_num_groups: 2
  model.zero_init: false
  model.input_skip: false
  diffusion.schedule: linear
  diffusion.target: noise
  diffusion.shift: 1.0
  diffusion.stratified: false
  diffusion.sampling_steps: 4
  space.name: voxel
  train.steps: 10
  train.batch_size: 1
  train.optimizer: adamw
  train.lr: 0.001
  train.warmup_steps: 2
  train.betas: [0.9, 0.999]
  train.checkpoint_every: 100
  train.validate_every: 100
  train.validation_cases: 32
  train.preview_every: 1000
  train.preview_count: 2
  train.preview_steps: 2
thick-slices:
  data.augment.zoom_probability: 0.0
  model.block_out_channels: [16, 32, 48]
  diffusion.target: v
  diffusion.shift: 1.0
  diffusion.sampler: dpm++
  diffusion.sampling_steps: 10
  space.name: voxel
  condition._target_: unet3d.ThickSlices
  condition.drop_probability: 0.0
  condition.label_head: true
  condition.with_mask: false
  condition.thickness: 4
  train.steps: 1000
  train.checkpoint_every: 250
  train.validate_every: 250
  train.preview_every: 500
translate:
  data.augment.zoom_probability: 0.0
  data.intensity._target_: unet3d.StretchedScale
  model.block_out_channels: [16, 32, 48]
  diffusion.target: v
  diffusion.shift: 4.0
  diffusion.sampler: dpm++
  diffusion.sampling_steps: 10
  space.name: voxel
  condition._target_: unet3d.ByImage
  condition.drop_probability: 0.0
  condition.label_head: true
  condition.with_mask: false
  train.steps: 1000
  train.checkpoint_every: 250
  train.validate_every: 250
  train.preview_every: 500
