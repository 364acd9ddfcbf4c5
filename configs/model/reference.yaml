# 275 M parameters. At 26x256x256, attention runs at 4x8x8.
block_out_channels: [32, 64, 64, 128, 256, 512, 512]
down_block_types:
  [DownBlock3D, DownBlock2D, DownBlock3D, DownBlock2D, DownBlock3D, AttnDownBlock3D, DownBlock3D]
up_block_types:
  [UpBlock3D, AttnUpBlock3D, UpBlock2D, UpBlock3D, UpBlock2D, UpBlock3D, UpBlock3D]
