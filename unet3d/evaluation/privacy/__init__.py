"""The screen for copies of training scans, and what a shared report may hold."""
