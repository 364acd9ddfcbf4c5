"""Quality against training time. See docs/results.md."""
