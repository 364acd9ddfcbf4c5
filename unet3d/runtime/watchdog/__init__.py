"""Ends a job that has stopped moving, and makes its first cause the last thing printed.

Each rank has a guard: a small separate process, so that it works while the rank is frozen or holds
the GIL. The guard reads its rank's heartbeat from shared memory and talks to the other guards
through a board of files in the run folder. Nothing goes through the process group.
"""
