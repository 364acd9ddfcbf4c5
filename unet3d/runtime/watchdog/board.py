"""The files through which ranks and guards tell each other what is happening.

A full or missing disk must not stop a guard, so no method raises `OSError`.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from unet3d.runtime.atomic import write_text


@dataclass(frozen=True)
class Cause:
    status: int
    message: str
    reporter: int
    # A stall's message is not known until the guards have pooled what they see.
    pending: bool = False


class Board:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, name: str, record: dict[str, Any]) -> None:
        with suppress(OSError):
            write_text(self.folder / name, json.dumps(record), durable=False)

    def read(self, prefix: str) -> list[dict[str, Any]]:
        records = []
        with suppress(OSError):  # Listing the folder also refreshes an NFS client's view of it.
            for path in sorted(self.folder.iterdir()):
                if path.name.startswith(prefix):
                    with suppress(OSError, ValueError):
                        records.append(json.loads(path.read_bytes()))
        return records

    def cause(self) -> Cause | None:
        return next((Cause(**record) for record in self.read("cause")), None)

    def claim(self, cause: Cause) -> Cause:
        """Offer a cause for the job's end. Return the one that was offered first."""
        try:
            os.close(os.open(self.folder / "claim", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return wait_for(self.cause, seconds=2) or cause
        except OSError:
            return cause
        self.post("cause", asdict(cause))
        return cause


def wait_for(look: Callable[[], Any], seconds: float) -> Any:
    """Return the first true value that `look` gives, or its last value when time is up."""
    deadline = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found
