"""Grids, and how a volume moves from one to another."""
