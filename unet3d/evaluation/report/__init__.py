"""One `Report`, made of sections, and the modules that build it for each kind of evaluation."""
