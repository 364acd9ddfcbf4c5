"""From a user's images to the model's grid, and from there back.

`InputReader` opens and checks the inputs. A function such as `in_scan` then lays the model's grid
in them, as a list of reversible steps. `PlacedInputs.restore` undoes those for a sample.
"""
