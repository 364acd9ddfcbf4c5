"""Hydra's YAML to checked dataclasses, once."""
