"""The whole of `unet3d doctor`: the checks, then each transport that may be tried."""

import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from unet3d.checks.doctor import transports
from unet3d.checks.doctor.checks import (
    Resources,
    Wheel,
    check_resources,
    check_software,
    visible_cards,
)
from unet3d.checks.doctor.convolutions import check_convolutions
from unet3d.checks.doctor.probe import ProbeRank, run_probe
from unet3d.checks.doctor.topology import Card, Topology, read_topology
from unet3d.checks.doctor.transports import Transport, Trial
from unet3d.models.kernels import switch
from unet3d.runtime.devices import DTYPES, capability_of, choose_precision
from unet3d.runtime.memory import GIB
from unet3d.structs import Finding

_CPU = torch.device("cpu")
NO_TRANSPORT_FIX = (
    "NCCL_DEBUG=INFO shows more. With several network interfaces, set NCCL_SOCKET_IFNAME "
    "(GLOO_SOCKET_IFNAME on a CPU). One process needs no transport"
)


@dataclass(frozen=True)
class Examination:
    wheel: Wheel
    topology: Topology
    free: Resources
    findings: list[Finding]
    trials: list[Trial]
    kernels: bool

    @property
    def healthy(self) -> bool:
        return not any(finding.fatal for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        record, chosen = asdict(self), transports.best(self.trials)
        record["topology"]["links"] = {f"{a}-{b}": v for (a, b), v in self.topology.links.items()}
        return {
            "format_version": 1,
            "ok": self.healthy,
            "transport": chosen and asdict(chosen),
            **record,
        }

    def __str__(self) -> str:
        topology, free = self.topology, self.free
        lines = [f"torch {self.wheel.version}, built for CUDA {self.wheel.cuda or 'none'}"]
        if topology.cards:
            lines.append(f"Driver {topology.driver}, up to CUDA {topology.driver_cuda}")
        lines += [
            f"GPU {card.index}: {card.name}, {card.memory}, compute capability {card.capability}, "
            f"IOMMU {card.iommu}, ACS {card.acs}"
            for card in topology.cards
        ]
        lines += [f"GPU {a} to GPU {b}: {link}" for (a, b), link in topology.links.items() if a < b]
        lines.append(
            f"Free: {free.memory / GIB:.1f} GiB of RAM, {free.shared_memory / GIB:.1f} GiB in "
            f"/dev/shm, {free.disk / GIB:.1f} GiB of disk"
        )
        if self.kernels:
            lines.append("The Triton kernels match the plain layers, and will be used.")
        for trial in self.trials:
            result = (
                f"FAILED: {trial.failure}" if trial.failure else f"right in {trial.seconds:.2f} s"
            )
            lines.append(f"All-reduce over {trial.transport}: {result}")
        lines += [f"{'Error' if each.fatal else 'Note'}: {each}" for each in self.findings]
        if chosen := transports.best(self.trials):
            lines.append(
                f"What works: {chosen}. Training runs the same test and applies its result."
            )
        return "\n".join(lines)


def examine(
    folder: Path, parameters: int, processes: int | None, try_p2p: bool, deadline: float
) -> Examination:
    topology, wheel, free = read_topology(), Wheel.installed(), Resources.measure(folder)
    on_gpu = wheel.sees_cards
    most = torch.cuda.device_count() if on_gpu else processes or 2
    processes = min(processes or most, most)
    cards = visible_cards(topology, processes)
    findings = list(check_software(topology, cards, wheel))
    findings += check_resources(free, parameters, processes, on_gpu, checkpoints=3)
    trials = []
    if processes > 1:
        trials = _try_transports(
            topology, cards, processes, parameters, try_p2p, deadline, findings
        )
    # Last, since this process then holds the cards, which may allow only one.
    devices = [torch.device("cuda", index) for index in range(processes)] if on_gpu else [_CPU]
    precision = choose_precision("auto", list(map(capability_of, devices)))
    faults = [fault for device in devices if (fault := check_convolutions(device, precision))]
    findings += faults
    # The kernels call convolutions too, and would take the blame.
    kernels = not faults and _check_kernels(devices, DTYPES[precision], findings)
    return Examination(wheel, topology, free, findings, trials, kernels)


def _check_kernels(
    devices: list[torch.device], dtype: torch.dtype, findings: list[Finding]
) -> bool:
    if not switch.are_wanted(devices[0].type == "cuda"):
        return False
    for device in devices:
        if fault := switch.find_fault(device, dtype):
            found, fix = f"cannot be used on {device}, because {fault}", "Runs go on, more slowly"
            findings.append(Finding("no-triton", "The Triton kernels", found, fix, fatal=False))
            return False
    return True


def _try_transports(
    topology: Topology,
    cards: list[Card],
    processes: int,
    parameters: int,
    try_p2p: bool,
    deadline: float,
    findings: list[Finding],
) -> list[Trial]:
    on_gpu = torch.cuda.is_available()
    order = [transports.GLOO]
    if on_gpu:
        p2p = Transport("p2p", {}) if try_p2p else transports.safe_p2p(topology, cards)
        order = transports.candidates("auto", p2p, os.environ)
        if p2p is None:
            found = f"not tried, because {', '.join(transports.pcie_risks(topology, cards))}"
            fix = "`unet3d doctor --p2p` tries it anyway, which can freeze the machine"
            findings.append(Finding("p2p-unsafe", "Peer-to-peer", found, fix, fatal=False))

    def probe(transport: Transport) -> Trial:
        with tempfile.TemporaryDirectory() as meeting:
            ranks = [
                ProbeRank(
                    rank,
                    processes,
                    f"cuda:{rank}" if on_gpu else "cpu",
                    parameters,
                    f"{meeting}/store",
                )
                for rank in range(processes)
            ]
            return run_probe(transport, ranks, deadline)

    trials = transports.try_in_order(order, probe)
    if transports.best(trials) is None:
        findings.append(
            Finding("no-transport", "All-reduce", "no transport works", NO_TRANSPORT_FIX)
        )
    return trials
