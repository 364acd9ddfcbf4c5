"""Python runs this at its start. It hides transformers, so that no test downloads by accident.

diffusers imports transformers wherever it finds it, which adds a quarter to each process's start.
"""

import sys

sys.modules["transformers"] = None
