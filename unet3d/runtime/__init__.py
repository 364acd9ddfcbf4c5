"""Processes, files and signals. Knows nothing about diffusion or CT."""
