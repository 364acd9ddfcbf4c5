"""From what the guards saw to a diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass

_STEP_ORDER = ("fetch", "forward", "backward", "agree", "update", "validate", "log")
_DISK = (
    "the disk under run.dir or --out is not answering",
    "Check it with `df` and `dmesg`, or use a local disk. If it is only slow, set watchdog.timeout",
)
_READING = (
    "reading that file hangs, or a data worker does",
    "Check the disk or network share, and put data.cache_dir on a local disk. "
    "hardware.workers=0 rules out the workers",
)
_TRANSPORT = (
    "a collective that never completes, most often from broken peer-to-peer copies",
    "Run `unet3d doctor`, and try hardware.transport=shm or socket",
)
_COMPUTE = (
    "the device or a library call hangs, or the machine is overloaded",
    "Look for Xid errors in `dmesg` and for other jobs. If it is only slow, set watchdog.timeout",
)
_BY_PHASE = {
    "data": _READING,
    "fetch": _READING,
    "load": _DISK,
    "log": _DISK,
    "checkpoint": _DISK,
    "write": _DISK,
}


@dataclass(frozen=True)
class Sighting:
    """One rank, as its guard sees it."""

    rank: int
    host: str
    pid: int
    step: int
    phase: str
    detail: str
    waited: float
    allowed: float
    stopped: bool
    memory: str = ""
    stacks: str = ""

    def activity(self) -> str:
        return describe_activity(self.phase, self.step, self.detail)


def describe_activity(phase: str, step: int, detail: str) -> str:
    text = f"in phase '{phase}'"
    if step:
        text += f" of step {step}"
    return f"{text} ({detail})" if detail else text


def _progress(seen: Sighting) -> tuple[int, int, bool]:
    """Sorts the rank that the others wait for first. Within a phase, a waiter names no file."""
    order = _STEP_ORDER.index(seen.phase) if seen.phase in _STEP_ORDER else len(_STEP_ORDER)
    return seen.step, order, not seen.detail


def headline(sightings: Sequence[Sighting], silent: Sequence[int]) -> str:
    """Sum up a stall. `silent` lists the ranks whose guard did not answer."""
    stopped = [seen for seen in sightings if seen.stopped]
    behind = min(stopped or sightings, key=_progress)
    who = f"rank {behind.rank} (process {behind.pid} on {behind.host})"
    wait = f"{behind.activity()} for {behind.waited:.0f} s"
    level = len(sightings) > 1 and len({_progress(seen) for seen in sightings}) == 1
    if stopped:
        what = f"{who} is frozen {wait}"
        cause, advice = "it was stopped by a signal or a debugger", "Find out what stopped it"
    elif silent:
        what = f"rank {', '.join(map(str, silent))} gives no sign of life, and {who} waits {wait}"
        cause, advice = "its machine is down or cut off", "Check that node and the network"
    elif level and behind.phase not in _BY_PHASE:
        what = f"every rank has been {wait}"
        cause, advice = _TRANSPORT
    else:
        what = f"{who} {'is behind: it ' * (len(sightings) > 1)}has been {wait}"
        cause, advice = _BY_PHASE.get(behind.phase, _COMPUTE)
    return (
        f"The job stalled: {what}.\nLikely cause: {cause}.\n"
        f"What to try: {advice}. The same command goes on from what was last saved."
    )


def details(sightings: Sequence[Sighting]) -> str:
    return "\n".join(
        f"=== Rank {seen.rank}, process {seen.pid} on {seen.host}{', STOPPED' * seen.stopped}: "
        f"{seen.activity()} for {seen.waited:.0f} s of {seen.allowed:.0f} s allowed\n"
        f"{seen.memory}\n{seen.stacks}"
        for seen in sightings
    )
