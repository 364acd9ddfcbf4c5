# For 32x128x128 latents. Attention runs at 4x8x8.
block_out_channels: [64, 128, 256, 512, 512]
down_block_types: [DownBlock2D, DownBlock3D, DownBlock3D, DownBlock3D, AttnDownBlock3D]
up_block_types: [AttnUpBlock3D, UpBlock3D, UpBlock3D, UpBlock2D, UpBlock3D]
planar_kernels: true
