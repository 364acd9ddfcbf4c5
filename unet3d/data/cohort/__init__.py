"""A whole cohort: its usable cases, their labels, and the split between them."""
