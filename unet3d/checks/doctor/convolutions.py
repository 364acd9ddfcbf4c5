"""Check that a device's convolutions run, and agree with the CPU's in fp32.

A cuDNN that is mixed from two installations makes every convolution raise. Some CPUs give wrong
values for one stride in bf16, with no error, and a network then learns around the fault.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from unet3d.runtime.devices import DTYPES, autocast
from unet3d.runtime.errors import InputError
from unet3d.structs import Finding

Convolution = nn.Conv3d | nn.ConvTranspose3d

# Of an error's norm, against the norm of the fp32 result. A card may compute fp32 as TF32.
_TOLERANCES = {"fp32": 5e-3, "fp16": 1e-2, "bf16": 3e-2}
_MOST_CHANNELS = 32  # Enough to reach the libraries' vectorised code, and quick on a CPU.
_OUTPUT_SIZE = (3, 5, 6)


def _plain_convolutions() -> Iterator[Convolution]:
    yield nn.Conv3d(16, 16, 3, padding=1)
    yield nn.ConvTranspose3d(16, 16, 4, stride=2, padding=1)


def _convolutions_like(network: nn.Module) -> Iterator[Convolution]:
    """One narrow convolution with random weights for each kind that the network has."""
    seen = set()
    for layer in network.modules():
        if not isinstance(layer, Convolution):
            continue
        kind: Any = nn.ConvTranspose3d if layer.transposed else nn.Conv3d
        channels = [min(each, _MOST_CHANNELS) for each in (layer.in_channels, layer.out_channels)]
        settings = (kind, *channels, layer.kernel_size, layer.stride, layer.dilation)
        if settings not in seen:
            seen.add(settings)
            yield kind(*channels, layer.kernel_size, layer.stride, dilation=layer.dilation)


def _output_and_gradients(
    layer: Convolution, volumes: Tensor, device: torch.device, precision: str
) -> list[Tensor]:
    layer = copy.deepcopy(layer).to(device)
    volumes = volumes.detach().to(device).requires_grad_()
    with autocast(device, precision):
        output = layer(volumes).float()
    results = [output]
    if torch.is_grad_enabled():
        results += torch.autograd.grad(output.square().sum(), [volumes, layer.weight])
    return [each.detach().cpu() for each in results]


def _largest_error(layer: Convolution, device: torch.device, precision: str) -> float:
    size = list(_OUTPUT_SIZE)
    if not layer.transposed:
        for axis in range(3):
            reach = layer.dilation[axis] * (layer.kernel_size[axis] - 1) + 1
            size[axis] = (size[axis] - 1) * layer.stride[axis] + reach
    volumes = torch.randn(2, layer.in_channels, *size)
    expected = _output_and_gradients(layer, volumes, torch.device("cpu"), "fp32")
    errors = []
    for layout in (torch.contiguous_format, torch.channels_last_3d):
        laid_out = volumes.contiguous(memory_format=layout)
        found = _output_and_gradients(layer, laid_out, device, precision)
        errors += [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()


def _cudnn_version() -> str:
    try:
        number = torch.backends.cudnn.version()
    except RuntimeError:  # torch refuses a cuDNN that is older than the one it was built with.
        return "another version than torch was built with"
    if number is None:
        return "none in this build of torch"
    return f"{number // 10_000}.{number // 100 % 100}.{number % 100}"


def _finding(device: torch.device, precision: str, found: str, has_raised: bool) -> Finding:
    if device.type == "cuda":
        cuda = (torch.version.cuda or "12").partition(".")[0]
        fix = (
            "torch has most likely loaded part of another cuDNN. Take that out of LD_LIBRARY_PATH, "
            f"or run `pip install --upgrade nvidia-cudnn-cu{cuda}`, or remove the system's "
            "libcudnn packages"
        )
        if not has_raised:
            fix = "Try fp32. If that is wrong too, update cuDNN and the driver, or change the card"
    elif DTYPES[precision] != torch.float32:
        fix = "Use fp32, by hardware.precision or --precision"
    else:
        fix = "Install torch again, as scripts/install.sh does"
    subject = f"A convolution on {device} in {precision}"
    if has_raised or device.type == "cuda":
        subject += f" (torch {torch.__version__}, cuDNN {_cudnn_version()})"
    return Finding("bad-convolution", subject, found, fix)


def check_convolutions(
    device: torch.device, precision: str, network: nn.Module | None = None, backward: bool = True
) -> Finding | None:
    """Run plain convolutions, and each kind in `network`. Sampling needs no `backward` pass.

    Return the first fault, or None. No random generator is changed.
    """
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward):
        torch.default_generator.manual_seed(0)
        layers = list(_plain_convolutions())
        # In fp32 on a CPU, a network's convolutions would only be compared with themselves.
        if network is not None and (device.type, precision) != ("cpu", "fp32"):
            layers += _convolutions_like(network)
        for layer in layers:
            try:
                error = _largest_error(layer, device, precision)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as failure:
                cause = (str(failure).strip().splitlines() or ["no message"])[0][:200].rstrip(".")
                return _finding(device, precision, f"fails to run ({cause})", has_raised=True)
            if not error <= _TOLERANCES[precision]:
                found = (
                    f"differs from the CPU's in fp32 by {error:.0%}, with the kernel "
                    f"{layer.kernel_size} and the stride {layer.stride}"
                )
                return _finding(device, precision, found, has_raised=False)
    return None


def require_convolutions(
    device: torch.device, precision: str, network: nn.Module | None = None, backward: bool = True
) -> None:
    if fault := check_convolutions(device, precision, network, backward):
        raise InputError(str(fault))
