"""Whether samples help a segmenter: its examples, its training, and the verdict."""
