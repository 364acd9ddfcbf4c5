"""A card for a machine that has none: the CPU does the arithmetic, and the rules are a card's.

A tensor is on the card if its storage is marked. Whatever CUDA would refuse raises `DeviceError`:
an operation on tensors of both sides, a generator of the other side, or NumPy on the card's memory.
It says nothing of CUDA's autocast, cuDNN or NCCL.
"""

import sys

import accelerate
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from unet3d.runtime import devices, seeding

CARD, HOST = torch.device("cpu", 1), torch.device("cpu")
IN_USE = "The pretend card ran a convolution."
_COPIES = {"copy_", "_foreach_copy_", "set_"}  # These may cross from one side to the other.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # Indices may be the host's.


class DeviceError(Exception):
    """No handler in the package takes it for an error of its own."""


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors(value)
        elif isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            found.append(value)
    return found


def _is_on_card(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "on_card")


def _place(tensor, on_card):
    with torch._C.DisableTorchFunction():
        attributes = vars(tensor.untyped_storage())
    if on_card:
        attributes["on_card"] = True
    else:
        attributes.pop("on_card", None)
    return tensor


def _names_card(value):
    return isinstance(value, torch.device) and value == CARD


def _on_host(values):
    return tree_map(lambda value: HOST if _names_card(value) else value, values)


def _destination(arguments, options):
    """Whether `to` moves to the card or to the host, or None if it only changes the type."""
    for value in (*arguments, *options.values()):
        if isinstance(value, Tensor):
            return _is_on_card(value)
        if isinstance(value, torch.device | str):
            return torch.device(value) == CARD
    return None


class CardGenerator(torch.Generator):
    device = CARD


class _Placement(TorchFunctionMode):
    """Puts tensors on the card, takes them off it, and says where they are."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        first = next(iter(_tensors(arguments[:1])), None)
        on_card = first is not None and _is_on_card(first)
        if name == "__get__":
            answers = {"device": CARD, "is_cpu": False} if on_card else {}
            attribute = getattr(function.__self__, "__name__", None)
            return answers[attribute] if attribute in answers else function(*arguments)
        if name in ("numpy", "__array__") and on_card and not options.get("force"):
            raise DeviceError("NumPy cannot read a tensor on the card.")
        if (generator := options.get("generator")) is not None:
            draws_on_card = on_card or _names_card(options.get("device"))
            if draws_on_card != isinstance(generator, CardGenerator):
                raise DeviceError(f"{name} got a generator of the other device.")

        if name in ("to", "cpu") and first is not None:
            wanted = False if name == "cpu" else _destination(arguments[1:], options)
        elif name == "new_tensor" and "device" not in options:
            wanted = on_card
        else:
            wanted = _destination((), {"device": options.get("device")})
        if wanted:
            arguments, options = _on_host((arguments, options))
        if name == "one_hot" and on_card:  # It makes its result in C++, where `device` is the host.
            return _place(function(_place(first.clone(), False), *arguments[1:], **options), True)
        result = function(*arguments, **options)
        if name == "__deepcopy__" and on_card:
            return _place(result, True)
        if wanted is not None and _tensors([result]) and wanted != _is_on_card(result):
            # A move is a copy, and a factory such as `as_tensor` may have shared its input.
            result = _place(result.clone(), wanted)
        return result


class _Rules(TorchDispatchMode):
    """Refuses mixed operands, and leaves each result on its operands' side."""

    has_convolved = False

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, operands = (
            operation.overloadpacket.__name__,
            _tensors([*arguments, *(options or {}).values()]),
        )
        on_card = [_is_on_card(each) for each in operands]
        if any(on_card) and name not in _COPIES:
            checked = operands[:1] if name in _INDEXING else operands
            # CUDA takes a single number from the host as a scalar.
            if any(not _is_on_card(each) and each.ndim and each.numel() for each in checked):
                raise DeviceError(f"{name} got tensors on the card and on the host.")
        result = operation(*arguments, **(options or {}))
        if any(on_card) and name not in _COPIES:
            for tensor in _tensors([result]):
                if not any(tensor is each for each in operands):
                    _place(tensor, True)
            if name == "convolution" and not self.has_convolved:
                self.has_convolved = True
                print(IN_USE, file=sys.stderr, flush=True)
        return result


def _replace_everywhere(old, new):
    """Modules have already imported the function by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("unet3d.") and vars(module).get(old.__name__) is old:
            setattr(module, old.__name__, new)


def _move_module(module, *arguments, **options):
    wanted = _destination(arguments, options)
    if wanted is None:
        return _MODULE_TO(module, *arguments, **options)
    for tensor in _tensors([*module.parameters(), *module.buffers()]):
        _place(tensor, wanted)
    return module


def _generator(*parts, device="cpu"):
    kind = CardGenerator if torch.device(device) == CARD else torch.Generator
    generator = kind()
    generator.manual_seed(seeding.derive_seed(*parts))
    return generator


_MODULE_TO = torch.nn.Module.to


def insert():
    """For the rest of this process, the package runs on the pretend card."""
    _replace_everywhere(devices.choose_device, lambda *_: CARD)
    _replace_everywhere(seeding.torch_generator, _generator)
    accelerate.Accelerator.device = property(lambda _: CARD)
    torch.nn.Module.to = _move_module
    _Placement().__enter__()
    _Rules().__enter__()
