# The reference model without its finest level, whose place the wavelet transform takes.
block_out_channels: [64, 64, 128, 256, 512, 512]
down_block_types:
  [DownBlock2D, DownBlock3D, DownBlock2D, DownBlock3D, AttnDownBlock3D, DownBlock3D]
up_block_types: [UpBlock3D, AttnUpBlock3D, UpBlock2D, UpBlock3D, UpBlock2D, UpBlock3D]
