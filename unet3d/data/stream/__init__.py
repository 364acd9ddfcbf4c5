"""From cached volumes to batches: their order, data augmentation and the loader."""
