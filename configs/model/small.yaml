# Learns small volumes on a CPU.
block_out_channels: [16, 16, 32, 64]
down_block_types: [DownBlock2D, DownBlock3D, DownBlock3D, DownBlock3D]
up_block_types: [UpBlock3D, UpBlock3D, UpBlock2D, UpBlock2D]
layers_per_block: 1
norm_num_groups: 4
planar_kernels: true
