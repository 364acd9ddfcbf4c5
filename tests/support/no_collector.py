"""Imported first. Modules live for ever, so the collector need not search them as they load."""

import gc

gc.disable()
