"""Evaluate samples for fidelity, diversity and memorisation, and diagnose a poor model."""
