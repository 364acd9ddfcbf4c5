"""Quality against training time. See docs/recipes.md."""
