"""Real lesions, and the shapes and places of new ones. Arrays are (depth, height, width)."""
