# Learns small volumes on a CPU, in wavelet space, which takes the place of the finest level.
block_out_channels: [32, 32, 48]
down_block_types: [DownBlock3D, DownBlock3D, DownBlock3D]
up_block_types: [UpBlock3D, UpBlock3D, UpBlock3D]
layers_per_block: 1
norm_num_groups: 4
planar_kernels: true
