# For tests: too small to learn anatomy.
block_out_channels: [8, 8]
down_block_types: [DownBlock3D, DownBlock2D]
up_block_types: [UpBlock3D, UpBlock2D]
layers_per_block: 1
norm_num_groups: 2
planar_kernels: true
