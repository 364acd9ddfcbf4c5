"""Ask `nvidia-smi`, which itself hangs when the driver does."""

import subprocess


def nvidia_smi(*arguments: str, timeout: float = 15) -> str | None:
    """Return its output, or None if it is absent, fails or does not answer in time."""
    try:
        process = subprocess.Popen(
            ["nvidia-smi", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
    except OSError:
        return None
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # Without waiting: a process stuck in the driver never ends.
        return None
    return output if process.returncode == 0 else None
