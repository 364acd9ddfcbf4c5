"""Fetch a model from the Hugging Face hub, within a time limit."""

import queue
import threading
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from unet3d.runtime.console import say

# The small file comes first, and so shows soon whether the hub answers at all.
SECONDS_FOR = {"config.json": 20.0, "model.safetensors": 600.0}


def _download(name: str, file: str, seconds: float) -> str:
    """The client limits only single requests, and retries them. So it runs in a thread."""
    outcome: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def download() -> None:
        try:
            outcome.put(hf_hub_download(name, file))
        except Exception as error:  # Those of a proxy and of a transfer share no base class.
            outcome.put(error)

    say(f"Downloading {file} of {name}, for at most {seconds:g} s. --extractor none skips it.")
    threading.Thread(target=download, daemon=True).start()
    try:
        found = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"the hub did not send {file} within {seconds:g} s") from None
    if isinstance(found, Exception):
        raise OSError(str(found) or type(found).__name__) from found
    return found


def fetch(name: str) -> Path:
    """Return the folder of a model's files. Once they are there, the hub is never asked again."""
    for file, seconds in SECONDS_FOR.items():
        path = try_to_load_from_cache(name, file)
        folder = Path(path if isinstance(path, str) else _download(name, file, seconds)).parent
    return folder
