"""Measure whether samples help a segmenter."""
