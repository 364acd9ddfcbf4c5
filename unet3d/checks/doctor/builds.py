"""Which build of torch runs on a machine's driver and cards.

It needs only the standard library, so `scripts/install.sh` can run it before anything is installed:
`python -m unet3d.checks.doctor.builds` prints the arguments of each `pip install`, one to a line.
"""

import sys
from collections.abc import Sequence

from unet3d.runtime.nvidia import ListedCard, list_cards, visible

TESTED_TORCH = "2.13.0"
# The first drivers for CUDA 12 and 13. CUDA 13 builds begin at Turing, and 12.6 ends at Hopper.
_CUDA_12_DRIVER, _CUDA_13_DRIVER = 525, 580
_TURING, _BLACKWELL = 7.5, 10.0


def _numbers(capabilities: Sequence[str]) -> list[float]:
    return [float(each) for each in capabilities if each[:1].isdecimal()]


def driver_needed(driver: str, capabilities: Sequence[str]) -> int | None:
    """The driver to update to, if no build runs on this one."""
    is_new = any(each >= _BLACKWELL for each in _numbers(capabilities))
    needed = _CUDA_13_DRIVER if is_new else _CUDA_12_DRIVER
    return needed if int(driver.split(".")[0]) < needed else None


def build_for(driver: str, capabilities: Sequence[str]) -> str:
    numbers = _numbers(capabilities)
    is_old = int(driver.split(".")[0]) < _CUDA_13_DRIVER or min(numbers, default=_TURING) < _TURING
    return "cu126" if is_old and max(numbers, default=0) < _BLACKWELL else "cu130"


def pip_installs(build: str) -> list[str]:
    """The arguments of two installs: torch from PyTorch's index, then its needs from the usual one.

    pip before 23.3, as in Debian 12, rejects how PyTorch's index spells some of those needs.
    """
    torch = f"torch=={TESTED_TORCH}+{build}"
    return [f"{torch} --index-url https://download.pytorch.org/whl/{build} --no-deps", torch]


def main(cards: Sequence[ListedCard]) -> None:
    installs = [f"torch=={TESTED_TORCH}"]  # PyPI's build is for CUDA 13.
    if cards:
        driver, capabilities = cards[0].driver, [card.capability for card in cards]
        if needed := driver_needed(driver, capabilities):
            message = (
                f"Warning: driver {driver} is too old for torch. Update it to {needed} or later."
            )
            print(message, file=sys.stderr)
        if build_for(driver, capabilities) == "cu126":
            installs = pip_installs("cu126")
    print("\n".join(installs))


if __name__ == "__main__":
    main(visible(list_cards()) or list_cards())
