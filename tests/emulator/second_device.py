"""Pretend GPUs, on which the Python code takes its CUDA branches.

A tensor stays in host memory, and a tag on its storage says which card it is on. Whatever CUDA
would refuse raises here too: mixing devices, `.numpy()`, a CPU generator, an operation that has no
CUDA kernel, or a tensor handed to the other device's native module.
"""

import enum
import functools
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import to_dlpack

from aa_gaussians.native import backend

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten.equal}
_WAITING |= {aten.is_nonzero, aten._unique2, aten.unique_consecutive, aten._linalg_check_errors}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.addmm, aten.dot}
_FROM_HOST_VALUES = ("tensor", "as_tensor", "asarray", "new_tensor")


class Memory:
    """A card's memory, as torch's caching allocator keeps it: nothing is given back unasked."""

    def __init__(self, total):
        self.total, self.segments = total, []
        self.allocated = self.most_allocated = self.most_reserved = 0

    @property
    def reserved(self):
        return sum(segment.size for segment in self.segments)

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if segment.free < segment.size]

    def take(self, size):
        roomy = [segment for segment in self.segments if segment.free >= size]
        if not roomy:
            if self.reserved + size > self.total:
                self.empty_cache()
            if self.reserved + size > self.total:
                raise torch.OutOfMemoryError(f"The pretend GPU has no {size} bytes left")
            roomy = [SimpleNamespace(size=size, free=size)]
            self.segments += roomy
            self.most_reserved = max(self.most_reserved, self.reserved)
        segment = min(roomy, key=lambda segment: segment.free)
        segment.free -= size
        self.allocated += size
        self.most_allocated = max(self.most_allocated, self.allocated)
        return segment


class _Tag:
    """Lives as long as a storage on a card does."""

    _SMALL = 4096  # torch pools these apart

    def __init__(self, card, memory, size):
        self.card, self._segment = card, None
        if size > self._SMALL:
            self._memory, self._size, self._segment = memory, size, memory.take(size)

    def __del__(self):
        if self._segment:
            self._segment.free += self._size
            self._memory.allocated -= self._size


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def card_of(tensor):
    """None for the host."""
    tag = getattr(_storage(tensor), "tag", None)
    return tag and tag.card


def _site():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("aa_gaussians"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


class Machine:
    def __init__(self, cards, memory):
        self.memories = [Memory(memory) for _ in range(cards)]
        self.current = 0
        self.contexts = set()
        """The cards that this process has used."""
        self.waits = Counter()
        """How often each line has made the host wait for a card."""

    def card(self, device=None):
        """The card that torch would take `device` to mean, which is then in use."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                return None
            device = device.index
        index = self.current if device is None else device
        self.contexts.add(index)
        return index

    def place(self, tensor, card):
        storage = _storage(tensor)
        if card is None:
            storage.tag = None
        elif card_of(tensor) != card:
            storage.tag = _Tag(card, self.memories[card], storage.nbytes())
        return tensor

    def move(self, tensor, card, blocking=True):
        if card_of(tensor) == card:
            return tensor
        if blocking:
            self.wait()
        return _Move.apply(tensor, card, self)

    def wait(self, *_):
        self.waits[_site()] += 1

    def torch_cuda(self):
        """What stands in for each function of torch.cuda."""

        def memory(device=None):
            return self.memories[self.card(device)]

        def set_device(device):
            self.current = self.card(device)

        streams = [_Stream(torch.device("cuda", index)) for index in range(len(self.memories))]
        card = SimpleNamespace(name="Pretend GPU", major=9, minor=0)
        return {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.contexts),
            "device_count": lambda: len(self.memories),
            "current_device": lambda: self.current,
            "set_device": set_device,
            "synchronize": self.wait,
            "current_stream": lambda device=None: streams[self.card(device)],
            "get_device_name": lambda device=None: card.name,
            "get_device_properties": lambda device=None: card,
            "mem_get_info": lambda d=None: (memory(d).total - memory(d).reserved, memory(d).total),
            "memory_reserved": lambda device=None: memory(device).reserved,
            "memory_allocated": lambda device=None: memory(device).allocated,
            "max_memory_allocated": lambda device=None: memory(device).most_allocated,
            "empty_cache": lambda: memory().empty_cache(),
        }


class _Stream(NamedTuple):
    device: torch.device
    cuda_stream: int = 0

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: None)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, card, machine):
        ctx.origin, ctx.machine = card_of(tensor), machine
        with _disable_current_modes():
            return machine.place(tensor.detach().clone(), card)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.machine.move(gradient, ctx.origin), None, None


@functools.cache
def _has_cuda_kernel(operation):
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operation.name()
    return not has(name, "CPU") or any(has(name, key) for key in keys)


class _Operations(TorchDispatchMode):
    """Checks each operation's inputs, and puts its results where they are."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        cards = {card_of(tensor) for tensor in tensors} - {None}
        if not cards or kind is aten.set_:
            return operation(*args, **kwargs)
        if kind is aten.copy_:
            if card_of(args[0]) != card_of(args[1]) and args[1].dim() and not any(args[2:]):
                self.machine.wait()
            return operation(*args, **kwargs)
        if fault := self._fault(operation, tensors, args, kwargs):
            raise RuntimeError(f"{fault}: {operation} at {_site()}")
        masks = kind in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        if kind in _WAITING or operation is aten.repeat_interleave.Tensor or masks:
            self.machine.wait()
        result, (card,) = operation(*args, **kwargs), cards
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.machine.place(leaf, card)
        return result

    @staticmethod
    def _fault(operation, tensors, args, kwargs):
        kind = operation.overloadpacket
        if kind in _INDEXING:  # a GPU's tensor takes indices from the host, but not the reverse
            tensors = [args[0], *(value for value in args[2:3] if isinstance(value, Tensor))]
        if (operation._schema.is_mutable or kind in _INDEXING) and card_of(tensors[0]) is None:
            return "The first tensor is on the CPU and another is not"
        if len({card_of(t) for t in tensors if t.dim() or card_of(t) is not None}) > 1:
            return "Expected all tensors to be on one device"
        if kwargs.get("generator") is not None:
            return "A CPU generator for a CUDA tensor"
        integers = kind in _PRODUCTS and not tensors[0].is_floating_point()
        if integers or (torch.backends.cuda.is_built() and not _has_cuda_kernel(operation)):
            return "Not implemented for CUDA"
        return None


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and carries out what would put one on another device."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        machine = self.machine
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in ("device", "is_cuda", "is_cpu") and (card := card_of(args[0])) is not None:
                return torch.device("cuda", card) if asked == "device" else asked == "is_cuda"
        elif name == "pin_memory":
            return args[0].clone()
        elif name in ("cuda", "cpu"):
            return machine.move(args[0], machine.card(*args[1:2]) if name == "cuda" else None)
        elif name == "to":
            return self._to(*args, **kwargs)
        elif name in ("numpy", "__array__", "tolist") and card_of(args[0]) is not None:
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(f"Can't convert a CUDA tensor to numpy, at {_site()}")
            args = (machine.move(args[0].detach(), None), *args[1:])
        elif name == "new_tensor" and kwargs.get("device") is None:
            return machine.move(self._make(function, args, kwargs), card_of(args[0]))
        elif kwargs.get("device") is not None and name != "_parse_to":
            card = machine.card(kwargs["device"])
            if card is not None and kwargs.get("generator") is not None:
                raise RuntimeError(f"A CPU generator for a CUDA tensor, at {_site()}")
            made = self._make(function, args, kwargs)
            return (machine.move if name in _FROM_HOST_VALUES else machine.place)(made, card)
        elif getattr(function, "__module__", None) == "torch.nn.functional":
            with self:  # these are written in Python, and ask where their arguments are
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)

    @staticmethod
    def _make(function, args, kwargs):
        return function(*args, **kwargs | {"device": "cpu"})

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            card, dtype, lazy = card_of(args[0]), args[0].dtype, kwargs.get("non_blocking")
        else:
            device, dtype, lazy, _ = torch._C._nn._parse_to(*args, **kwargs)
            card = card_of(tensor) if device is None else self.machine.card(device)
        return self.machine.move(tensor.to(dtype or tensor.dtype, copy=copy), card, not lazy)


class _Shared(NamedTuple):
    capsule: object
    on_gpu: bool


class _Native:
    """A native module, or one of its objects, that takes only its own device's tensors."""

    def __init__(self, real, on_gpu):
        self._real, self._on_gpu = real, on_gpu

    def __getattr__(self, name):
        value = getattr(self._real, name)
        if not callable(value) or isinstance(value, enum.EnumMeta):
            return value

        def call(*args, **kwargs):
            result = value(*self._bare(list(args)), **{k: self._bare(v) for k, v in kwargs.items()})
            return _Native(result, self._on_gpu) if isinstance(value, type) else result

        return call

    def _bare(self, value):
        if isinstance(value, _Shared):
            if value.on_gpu != self._on_gpu:
                raise TypeError(f"A tensor is on the wrong device for its module, at {_site()}")
            return value.capsule
        if isinstance(value, list):
            return [self._bare(item) for item in value]
        if callable(value):
            return lambda *args: self._bare(value(*args))
        return value._real if isinstance(value, _Native) else value


@contextmanager
def pretend_gpus(kernels=None, cards=1, memory=24 << 30):
    """Gives the `Machine`. `kernels` is the host's module that plays the CUDA one."""
    machine, load = Machine(cards, memory), backend.load
    kernels = kernels or backend.default_module("cpu")

    def tagged(function):
        def run(*args, **kwargs):
            with _Calls(machine), _Operations(machine):
                return function(*args, **kwargs)

        return run

    def backward(*args, _run=torch.autograd._engine_run_backward, **kwargs):
        with _Calls(machine):  # the mode is off while it handles `backward` itself
            return _run(*args, **kwargs)

    def save(*args, _save=torch.save, **kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return _save(*args, **kwargs)

    @functools.cache
    def load_guarded(name):
        return _Native(kernels if name == "cuda" else load(name), on_gpu=name == "cuda")

    with pytest.MonkeyPatch.context() as patch:
        for name, function in machine.torch_cuda().items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch, "save", save)
        patch.setattr(torch.autograd, "_engine_run_backward", backward)
        patch.setattr(threading.Thread, "run", tagged(threading.Thread.run))
        patch.setattr(backend, "load", load_guarded)
        patch.setattr(backend, "to_dlpack", lambda t: _Shared(to_dlpack(t), card_of(t) is not None))
        for name in ("default_module", "_checked_module"):
            patch.setattr(backend, name, functools.cache(getattr(backend, name).__wrapped__))
        patch.setattr("aa_gaussians.native.rasterizer._idle", defaultdict(list))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with _Calls(machine), _Operations(machine):
            yield machine
