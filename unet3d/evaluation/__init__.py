"""Whether samples look real, vary, and copy no patient; and if they are noise, why."""
