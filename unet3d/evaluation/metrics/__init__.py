"""The figures. Each is computed from arrays, and comes with a 95% interval."""
