# Every key and its default. The groups below state only what they change. See docs/training.md.
# When a value in configs/ changes, its old one goes into unet3d/config/former_values.py.
defaults:
  - _self_
  - data: phantom
  - model: small
  - diffusion: ddpm
  - space: voxel
  - condition: none
  - hardware: auto
  - experiment: demo

format_version: 1
seed: 0

run:
  dir: null # null: a new folder under runs/. A folder with checkpoints is resumed.
  wandb_project: null # also log to this Weights & Biases project

data:
  root: null # a folder of scans, or a CSV manifest. See docs/data.md.
  phantoms: 0 # without a root, train on this many procedural phantoms
  modality: ct # ct, mr, pet. See docs/data.md.
  channels: null # several images a case, by their columns or nnU-Net's names, as in [T2, ADC]
  source_modality: null # of the source images of condition=image. null: the scans' own.
  shape: [32, 64, 64] # depth, height, width
  spacing: null # mm, same order: crop and pad to the shape. null: resize each scan to it.
  spacing_tolerance: 0.0 # an axis within this share of the spacing keeps its voxels as they are
  pooling: [1, 1, 1] # each voxel is the mean of a block of this size on a finer grid. A cascade sets it.
  patch: null # train on parts of this size, each with its position. null: on whole volumes.
  window: [-1000, 1000] # HU. Left at this, MR and PET get windows of their own.
  crop: null # body, mask, or a mask label's name or number
  crop_margin: 10.0 # mm around the crop, when resizing
  labels: null # the mask labels that a condition uses, by name or number. null: all.
  label_names: null # each label's spellings or values, as in {GTV: [gtv_1, "GTV *"], liver: [3]}
  hu_slope: 1.0 # HU = value * hu_slope + hu_intercept, for files that are not in HU
  hu_intercept: 0.0
  check_hu: true # refuse scans whose values do not look like HU
  trust: auto # when a file's qform and sform disagree: auto (refuse), qform, sform
  mask_alignment: auto # a mask of its scan's shape on another grid: auto (refuse), index, world
  on_error: stop # stop, skip
  include_samples: false # also train on volumes that a model made. They are never held out.
  validation_fraction: 0.1
  split_seed: null # decides who is held out. null: the seed.
  fold: null # of an nnU-Net dataset: hold out the validation cases of this fold instead
  limit: null # train on only this many cases, and hold the other patients out
  cache_dir: null # null: $XDG_CACHE_HOME/unet3d, or ~/.cache/unet3d
  augment:
    flip_probability: 0.5 # left-right
    zoom_probability: 0.5
    zoom_range: [0.9, 1.1]
    tell_model: true # tell the model each example's augmentation, so that samples have none
    affine_probability: 0.0 # a small turn, stretch and shift, against copying. Needs tell_model.
  intensity:
    _target_: unet3d.IntensityScale # from HU to the model's range. The default is linear.

# A section with a _target_ can name a class of your own, and then takes that class's arguments
# as further keys. See docs/python.md.
model:
  _target_: unet3d.UNet3DModel
  block_out_channels: ???
  down_block_types: ???
  up_block_types: ???
  layers_per_block: 2
  norm_num_groups: 32
  dropout: 0.0
  attention_head_dim: 64
  planar_kernels: false # 1x3x3 kernels in the 2D blocks
  zero_init: false # start the last layer of each branch, and of the model, at zero
  input_skip: false # add linear paths from the inputs to the output, scaled by the noise level

diffusion:
  timesteps: 1000
  schedule: linear # linear, cosine, straight (rectified flow's)
  target: noise # noise, clean, v, flow
  zero_terminal_snr: false # end the schedule in pure noise
  shift: null # more noise at the top of the schedule, by this factor. null: by the voxel count.
  times: uniform # of training: uniform, logit-normal, last (a plain regressor)
  stratified: false # spread the times evenly over each global batch
  min_snr: null # weigh errors by the signal-to-noise ratio, up to this. 5 is usual.
  sampler: ddpm # the exported model's default: ddpm, ddim, dpm++, dpm++sde
  sampling_steps: 1000
  step_placement: quadratic # of sampling steps: quadratic, or karras, with more at high noise
  autoguidance: 1.0 # above 1, keep the model of half the run, and sample away from it by this much

loss:
  _target_: unet3d.SquaredError

space:
  name: voxel # voxel, wavelet, latent
  factors: [2, 2, 2] # wavelet: 2 halves an axis, so [1, 2, 2] is in-plane
  detail_gain: 2.0 # wavelet: a band of differences along k axes is scaled by this to the k
  autoencoder: null # latent: its run folder, or a folder with a MONAI AutoencoderKL
  monai_range: [0.0, 1.0] # the values that a MONAI autoencoder takes for the window's ends
  tile: 32 # latent: the side of the tiles that are encoded and decoded, in latent positions

autoencoder: # what train.part=autoencoder trains. See docs/training.md.
  factors: [4, 4, 4] # compression of depth, height and width: 1, 2, 4, 8 or 16
  widths: [64, 128] # one for each halving of the largest factor
  latent_channels: 4
  layers_per_block: 1
  patch: [64, 128, 128] # it trains on parts of at most this size
  edge_weight: 1.0 # of the error in the differences between neighbouring voxels
  kl_weight: 1.0e-4

condition:
  _target_: null # null: the class that the name below stands for
  name: none # none, mask, joint, class, inpaint: see docs/training.md. lesion: docs/editing.md.
  drop_probability: 0.1 # how often training hides the condition, which guidance needs
  guidance: 1.0 # the exported model's default. 1: none.
  regions: random # inpaint: train on random regions, on labels, or on both
  label_head: false # joint: segment the scan while denoising it. Scans then need not have a mask.

atlas: # shapes from a template of the cohort, which the network paints. See docs/training.md.
  enabled: false
  numbers: [] # the manifest's numeric columns that `sample --input` can steer, as in [age]

cascade: # super-resolution stages above a base model on a coarser grid. See docs/training.md.
  factors: [] # each stage's [depth, height, width], coarsest first, as in [[2,2,2], [1,2,2]]
  steps: [6000] # of training: one number for all stages, or one for each
  minutes: null # as train.minutes, which is the base's: one number for all stages, or one for each
  widths: [16, 32] # of a stage's network, on its fine grid and on its coarse one
  blocks: 2 # on the coarse grid
  patch: [8, 8, 8] # a stage trains on parts of this many coarse voxels
  batch_size: 4 # patches, for each process
  lr: 8.0e-3
  sampling_steps: 10
  coarse: null # a trained model to build on, in place of training a base

train:
  part: diffusion # diffusion, autoencoder
  steps: 100000
  epochs: null # replaces steps when set
  minutes: null # end the run after this long, counted over all its resumes
  batch_size: 1 # for each process
  accumulation: 1 # batches for each optimiser step
  optimizer: adamw # adamw, muon
  lr: 1.0e-4
  lr_schedule: cosine # cosine, constant, wsd (constant, then a short decay: it can be extended)
  lr_scaling: none # by the global batch: none, sqrt, linear
  warmup_steps: 1000
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0 # null: no clipping
  ema_decay: 0.9999
  init_from: null # a run, an exported model, a checkpoint or a state_dict file, to fine-tune
  freeze: [] # parts of the model to keep as they are, such as [down_blocks, mid_block]
  checkpoint_every: 1000
  keep_checkpoints: 3 # the latest; the best is kept besides
  validate_every: 1000 # 0: never
  validation_cases: 32 # at most
  quality_samples: 8 # score and screen this many at each validation, and keep the best by them
  stop_early: true # end the run once those samples copy scans, or no longer gain
  preview_every: 5000 # 0: never
  preview_count: 4
  preview_steps: 50 # for quality samples too
  max_skipped_steps: 25 # this many non-finite steps in a row stop the run

hardware:
  device: auto # auto, cuda, cpu
  precision: auto # auto, fp32, fp16, bf16
  fused: true # the tuned layers. false: plain torch modules, same function and weights.
  compile: false # torch.compile, block by block
  gradient_checkpointing: false
  checkpoint_levels: null # checkpoint only this many of the finest levels. null: all.
  compress_gradients: null # reduce them in 16 bits. null: on GPUs that compute in 16 bits.
  sharding: none # none, optimizer (ZeRO-1), full (FSDP2)
  cpu_offload: false # with sharding=full, keep weights, moments and the average on the host
  check_memory: true # ask the planner before the first step
  workers: null # data workers for each process. null: sized to the machine.
  threads: null # CPU threads, shared by a machine's processes. null: as the launcher sets them.
  transport: auto # auto, p2p, shm, socket. See docs/machine.md.
  preflight: true # test the transport before a multi-process run

watchdog:
  enabled: true
  timeout: null # seconds for any phase. null: follow each phase's measured time.
  join_timeout: 60 # seconds to wait for all ranks to start
  memory_reserve_gib: null # stop with a checkpoint below this much free RAM. null: by model size.
