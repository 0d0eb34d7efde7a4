"""One run's training state: the fitter, the images that feed it, and per-photo corrections."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.captures.image_cache import ImageCache
from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.rendering.render import average_down
from aa_gaussians.runs.checkpoint import CheckpointError, pack_cameras
from aa_gaussians.studio.corrections import Exposures, Poses, rate_factor
from aa_gaussians.studio.pipeline import GaussianPipeline
from aa_gaussians.training.distributed import Ranks
from aa_gaussians.training.draws import Draws
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.initialise import initial_gaussians
from aa_gaussians.training.recipe import FULL_RUN
from aa_gaussians.training.step import Correct

Colour = tuple[float, float, float]

_WHITE, _BLACK = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)
_VIEWER_GREY = (0.149, 0.1647, 0.2157)
"""What splatfacto scores on after training on random backgrounds."""
_BLENDER_HALF_SIDE = 1.3
_THUMBNAIL_SIDE = 100
_SMALLEST_START = 128  # pixels along the shorter side, when the resolution starts low


class Fit:
    def __init__(self, pipeline: GaussianPipeline, steps: int, seed: int, ranks: Ranks) -> None:
        model, data = pipeline.model, pipeline.datamanager
        config, as_published = model.config, pipeline.config.as_published
        self.total_steps, self._ranks, self._config = steps, ranks, config
        self._capture, self._views = data.capture, data.train_views
        self._random_background, self.background = _background(pipeline)

        levels = data.config.train_downscales
        self._halvings = config.num_downscales or 0
        if config.num_downscales is None and not as_published:
            side = min(min(view.camera.width, view.camera.height) for view in self._views)
            self._halvings = sum(side // (max(levels) << n) >= _SMALLEST_START for n in (1, 2))
        self._check_size(max(levels) << self._halvings)
        self._cameras = [view.camera.scaled(1 / min(levels)) for view in self._views]
        self._draws = Draws(len(self._views), levels, seed)
        gigabytes = data.config.cache_gigabytes
        self.images = ImageCache(
            self._views,
            [level << halving for level in levels for halving in range(self._halvings + 1)],
            pipeline.device,
            as_published,
            budget=None if gigabytes is None else int(gigabytes * 1e9),
            on_device=data.config.cache_images == "gpu",
            workers=data.config.max_thread_workers,
            ranks_on_host=ranks.on_host,
        )
        self._finest = min(levels)
        if self.images.capacity == len(self._views):  # decode while the rest is set up
            for position in range(len(self._views)):
                self.images.prefetch(self._draws[position].view)

        points, colours = (None, None) if config.random_init else self._capture.seed_points()
        self.seed_point_count = 0 if points is None else len(points)
        papers_cube = as_published and self._capture.is_blender
        half_side = _BLENDER_HALF_SIDE * self._capture.scale if papers_cube else None
        start = initial_gaussians(self._cameras, points, colours, seed, half_side)
        self.fitter = Fitter(
            start.to(pipeline.device),
            self._cameras,
            model.method,
            config.recipe(),
            steps,
            seed=seed,
            as_published=as_published,
            white_background=not self._random_background and self.background == _WHITE,
            coarsest=max(levels) / min(levels) / config.train_subpixels,
            random_start=points is None,
            reduce=ranks.sum if ranks.count > 1 else None,
        )
        model.show(self.fitter, self.background)

        self._visits = steps * ranks.count / len(self._views)
        self._poses = self._exposures = None
        if config.camera_optimizer.mode != "off":
            photos = [view.photo_index for view in self._views]
            self._poses = Poses(config, self._cameras, photos, start.means, ranks)
            model.show_poses(self._poses.adam.table)
        if config.use_bilateral_grid:
            self._exposures = Exposures(config, len(self._views), pipeline.device, ranks)

    def _check_size(self, coarsest: int) -> None:
        for view in self._views:
            if min(view.camera.width, view.camera.height) // coarsest < 1:
                raise CaptureError(f"{view.photo.path} has no pixels left at level {coarsest}")
            if self._config.train_subpixels == 1:  # views_of has validated that camera
                continue
            try:
                view.camera.scaled(self._config.train_subpixels).validate()
            except ValueError as error:
                raise CaptureError(f"train_subpixels is too high: {error}") from error

    def step(self) -> tuple[Tensor, int]:
        """Train on this rank's next view. Returns the loss, still on the device, and the pixels."""
        step, ranks, config = self.fitter.steps_done, self._ranks, self._config
        position = step * ranks.count + ranks.rank
        index, level, random_colour = self._draws[position]
        progress = step / self.total_steps
        level <<= max(0, self._halvings - int(progress * FULL_RUN / config.resolution_schedule))
        camera, image, mask = self.images.get(index, level)
        if not self.images.complete:
            for ahead in range(1, 2 * self.images.workers + 1):
                self.images.prefetch(self._draws[position + ahead * ranks.count].view)

        photo, correct = self._views[index].photo_index, None
        if self._poses:
            pose = self._poses.adam.row(photo)
            camera = self._poses.apply(pose, camera)
        if self._exposures:
            grid = self._exposures.adam.row(index)
            correct = partial(self._exposures.apply, grid)
        if config.train_subpixels > 1:
            camera = camera.scaled(config.train_subpixels)
            correct = partial(_averaged, config.train_subpixels, correct)
        background = random_colour if self._random_background else self.background
        loss = self.fitter.step(camera, image, background, mask, correct)
        if self._poses:
            self._poses.step(photo, pose, rate_factor(progress, self._visits))
        if self._exposures:
            self._exposures.step(index, grid, rate_factor(progress, self._visits))
        return loss, camera.width * camera.height

    def thumbnail(self, photo: int) -> np.ndarray:
        """Taken from the cache, so that showing the cameras decodes nothing twice."""
        index = next(i for i, view in enumerate(self._views) if view.photo_index == photo)
        image = self.images.get(index, self._finest).image
        stride = max(1, min(image.shape[:2]) // _THUMBNAIL_SIDE)
        return image[::stride, ::stride].numpy(force=True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "fitter": self.fitter.state_dict(),
            "cameras": pack_cameras(self._cameras),
            "transform": self._capture.transform,
            "scale": self._capture.scale,
            "background": self.background,
            **{name: each.adam.state_dict() for name, each in self._corrections().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, now = state["cameras"]["viewmats"], pack_cameras(self._cameras)["viewmats"]
        if saved.shape != now.shape or not torch.allclose(saved, now, atol=1e-3):
            raise CheckpointError(
                f"The checkpoint was trained on other cameras ({len(saved)}) than the dataset now "
                f"gives ({len(now)}). Resume with the same data and the same parser flags."
            )
        self.fitter.load_state_dict(state["fitter"])
        for name, each in self._corrections().items():
            if name in state:
                each.adam.load_state_dict(state[name])

    def _corrections(self) -> dict[str, Poses | Exposures]:
        both = {"poses": self._poses, "exposures": self._exposures}
        return {name: each for name, each in both.items() if each}


def _averaged(side: int, then: Correct | None, image: Tensor) -> Tensor:
    means = average_down(image, side)
    return means if then is None else then(means)


def _background(pipeline: GaussianPipeline) -> tuple[bool, Colour]:
    """Whether to train on random colours, and the colour to use otherwise and afterwards."""
    choice, own = pipeline.model.config.background_color, pipeline.datamanager.alpha_colour()
    if choice in ("white", "black"):
        return False, _WHITE if choice == "white" else _BLACK
    if choice == "random":
        return True, own or _VIEWER_GREY
    has_alpha = any(photo.has_alpha for photo in pipeline.datamanager.capture.train)
    return own is None and has_alpha and not pipeline.config.as_published, own or _BLACK
