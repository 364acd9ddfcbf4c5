name: voxel
