"""Ask `nvidia-smi`, which itself hangs when the driver does."""

import csv
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple

_FIELDS = "index,uuid,name,pci.bus_id,memory.total,compute_cap,driver_version"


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


class ListedCard(NamedTuple):
    number: int
    uuid: str
    name: str
    bus: str
    memory: str  # As in "24576 MiB".
    capability: str
    driver: str

    @property
    def memory_bytes(self) -> int:
        return int(re.sub(r"\D", "", self.memory) or 0) * 2**20


def list_cards(ask: Callable[..., str | None] = nvidia_smi) -> list[ListedCard]:
    """Old drivers, such as 470, refuse a query for the capability. It is then "unknown"."""
    for fields in (_FIELDS, _FIELDS.replace("compute_cap,", "")):
        listing = (ask(f"--query-gpu={fields}", "--format=csv,noheader") or "").splitlines()
        rows = [
            row
            for row in csv.reader(listing, skipinitialspace=True)
            if len(row) == fields.count(",") + 1 and row[0].isdecimal()
        ]
        if rows:
            return [
                ListedCard(
                    int(number), uuid, name, bus, memory, "".join(known) or "unknown", driver
                )
                for number, uuid, name, bus, memory, *known, driver in rows
            ]
    return []


def visible(cards: Sequence[ListedCard]) -> list[ListedCard]:
    """Return the cards that CUDA_VISIBLE_DEVICES leaves, without asking torch.

    By default CUDA numbers the fastest cards first, unlike nvidia-smi. Memory stands in for speed.
    """
    if (asked := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(cards)
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cards = sorted(cards, key=lambda card: -card.memory_bytes)
    chosen = []
    for word in map(str.strip, asked.split(",")):
        named = (
            c
            for at, c in enumerate(cards)
            if word == str(at) or (word[:4] == "GPU-" and c.uuid.startswith(word))
        )
        if (card := next(named, None)) is None:
            break  # As CUDA does at the first name that it does not know.
        chosen.append(card)
    return chosen
