"""Scans on disk to tensors and back. The only layer that knows HU, file axes and affines."""
