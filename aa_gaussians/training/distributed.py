"""The processes that train one scene together, each on different views."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. The default is a process on its own."""

    rank: int = 0
    count: int = 1
    on_host: int = 1
    host_group: dist.ProcessGroup | None = None  # carries CPU tensors without waiting for a GPU

    def sum(self, tensor: Tensor) -> None:
        """Replace a tensor by its sum over the ranks."""
        if self.count > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self.host_group)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked in order of rank."""
        stacked = tensor.new_zeros(self.count, *tensor.shape)
        stacked[self.rank] = tensor
        self.sum(stacked)
        return stacked

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return self.gather(torch.tensor(flags, dtype=torch.int32)).any(dim=0).bool().tolist()

    def identical(self, tensors: Iterable[Tensor]) -> bool:
        """Whether 32-bit tensors have the same shape and checksum on every rank."""
        if self.count == 1:
            return True
        sums = [(len(t), int(t.contiguous().view(torch.int32).sum())) for t in tensors]
        everyone = self.gather(torch.tensor(sums))
        return bool((everyone == everyone[0]).all())


@contextmanager
def joined(url: str, rank: int, count: int, on_host: int, device: torch.device) -> Iterator[Ranks]:
    """Meet the other ranks at `url`: over NCCL on GPUs, over gloo on CPUs."""
    if count == on_host:  # nothing need listen beyond this machine
        for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", url, world_size=count, rank=rank)
    try:
        group = cast(dist.ProcessGroup, dist.new_group(backend="gloo")) if on_gpu else None
        yield Ranks(rank, count, on_host, group)
    finally:
        dist.destroy_process_group()
