"""Training images, decoded ahead of need and kept within a memory budget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.pyramid import downscale_depth, downscale_mask
from aa_gaussians.captures.views import View
from aa_gaussians.native.memory import available_bytes

_SHARE_OF_MEMORY = 0.25
"""The images may take this much of what is free. The Gaussians need the rest."""
_STREAMING_BUDGET = 250_000_000
"""Images that do not fit are decoded again and again whatever the cache's size, so keep little."""


@dataclass(frozen=True)
class Target:
    camera: Camera
    image: Tensor  # uint8 [H, W, 3], or [H, W, 4] with straight alpha
    mask: Tensor | None  # bool [H, W], True to keep
    depth: Tensor | None = None  # float32 [H, W] in the model's units, 0 where unknown

    def __iter__(self) -> Any:
        return iter((self.camera, self.image, self.mask))


class ImageCache:
    """Keeps every level of the first views that fit.

    Training visits each view once before it repeats any, so evicting one view for another could
    only lower the share of hits.
    """

    def __init__(
        self,
        views: Sequence[View],
        levels: Iterable[int],
        device: torch.device,
        *,
        budget: int | None = None,
        on_device: bool = True,
        workers: int | None = None,
        ranks_on_host: int = 1,
        depth: bool = False,
    ) -> None:
        self._views, self._levels = views, sorted(set(levels))
        self._device, self._with_depth = device, depth
        sizes = [self._bytes(view) for view in views]
        self.total_bytes = sum(sizes)
        fits_device = self.total_bytes <= _SHARE_OF_MEMORY * available_bytes(device)
        self._on_gpu = device.type == "cuda" and on_device and fits_device
        if budget is None:
            host = _SHARE_OF_MEMORY * available_bytes(torch.device("cpu")) / ranks_on_host
            fits = self._on_gpu or self.total_bytes <= host
            budget = self.total_bytes if fits else min(int(host), _STREAMING_BUDGET)
        self.capacity = int(np.searchsorted(np.cumsum(sizes), budget, side="right"))
        self.workers = workers or min(16, torch.get_num_threads())
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="images")
        self._kept: dict[int, dict[int, Target]] = {}
        self._loading: dict[int, Future[dict[int, Target]]] = {}

    @property
    def complete(self) -> bool:
        """Whether every view is in memory."""
        return len(self._kept) == len(self._views)

    def bytes_to_come(self) -> int:
        """How much more of the training device's memory the cache will take."""
        if self._device.type == "cuda" and not self._on_gpu:
            return 0
        decoded = self._kept.keys() | {view for view, job in self._loading.items() if job.done()}
        return sum(self._bytes(self._views[i]) for i in range(self.capacity) if i not in decoded)

    def prefetch(self, view: int) -> None:
        """Start decoding a view that `get` will be asked for."""
        if view not in self._kept and view not in self._loading:
            self._loading[view] = self._pool.submit(self._load, view)

    def get(self, view: int, level: int) -> Target:
        """One level of a view, on the training device."""
        levels = self._kept.get(view)
        if levels is None:
            self.prefetch(view)
            levels = self._loading.pop(view).result()
            if view < self.capacity:
                self._kept[view] = levels
        target = levels[level]
        return target if self._on_gpu or self._device.type == "cpu" else self._upload(target)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _bytes(self, view: View) -> int:
        masked = view.photo.mask_path is not None or view.photo.lens.projection == "fisheye"
        has_depth = self._with_depth and view.photo.depth_path is not None
        pixel = 3 + view.photo.has_alpha + masked + 4 * has_depth
        size = view.camera.width * view.camera.height * pixel
        return sum(size // level**2 for level in self._levels)

    def _load(self, index: int) -> dict[int, Target]:
        view = self._views[index]
        image, mask = view.read()
        depth = view.read_depth() if self._with_depth else None
        levels = {}
        for level in self._levels:
            kept = downscale_mask(mask, level)
            target = Target(
                view.camera.scaled(1 / level),
                torch.from_numpy(view.photo.downscale(image, level)),
                None if kept is None else torch.from_numpy(kept),
                None if depth is None else torch.from_numpy(downscale_depth(depth, level)),
            )
            levels[level] = self._upload(target) if self._on_gpu else target
        return levels

    def _upload(self, target: Target) -> Target:
        def upload(tensor: Tensor) -> Tensor:  # only a copy from pinned memory does not wait
            return tensor.pin_memory().to(self._device, non_blocking=True)

        mask, depth = (None if t is None else upload(t) for t in (target.mask, target.depth))
        return Target(target.camera, upload(target.image), mask, depth)
