"""`TrainingLoop`: trains a scene on a capture. It draws the photos, and corrects for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_cache import ImageCache, Target
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.rendering.render import Image, average_down
from aa_gaussians.training.corrections.exposure import Exposing, Exposures
from aa_gaussians.training.corrections.grids import Grids
from aa_gaussians.training.corrections.poses import PoseRefinement, Poses
from aa_gaussians.training.corrections.row_adam import RowAdam, rate_factor
from aa_gaussians.training.distributed import Ranks
from aa_gaussians.training.draws import Draws
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.init_from import start_from
from aa_gaussians.training.loop_options import LoopOptions
from aa_gaussians.training.objectives import (
    Corrected,
    Correction,
    DepthGuided,
    Differentiated,
    InPython,
    Objective,
)
from aa_gaussians.training.outset.start import Starter
from aa_gaussians.training.recipe import Recipe
from aa_gaussians.training.schedule import FULL_RUN
from aa_gaussians.training.state import pack_cameras
from aa_gaussians.training.strategies import Strategy

Colour = tuple[float, float, float]
PhotoLoss = Callable[[Image, Gaussians, Target, int, Colour], Tensor]
"""A loss in Python of the image, the scene, the photo, its view's index and the background."""

_WHITE, _BLACK = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)
_VIEWER_GREY = (0.149, 0.1647, 0.2157)
"""What splatfacto scores on after training on random backgrounds."""
_SKY_WEIGHT, _SKY_EVERY = 0.5, 8  # drawing depth slows a step, so only some steps guide the sky
_BEYOND_THE_DOME = 1.2
_THUMBNAIL_SIDE = 100
_SMALLEST_START = 128  # pixels along the shorter side, when the resolution starts low


class TrainingLoop:
    """One run's training state. Call `step` until `fitter.steps_done` is `total_steps`.

    `levels` are the downscales to train on. `start` replaces the capture's seed points, `loss` the
    recipe's loss and `strategy` its densification. `cache` holds arguments for `ImageCache`.
    A run that continues gives its state as `resume`, and then to `load_state_dict`.
    """

    def __init__(
        self,
        capture: Capture,
        method: MethodName | Method,
        total_steps: int,
        recipe: Recipe | None = None,
        options: LoopOptions | None = None,
        *,
        levels: Sequence[int] = (1,),
        device: torch.device | str = "cpu",
        seed: int = 0,
        protocol: Protocol = OURS,
        start: Gaussians | None = None,
        strategy: Strategy | None = None,
        loss: PhotoLoss | None = None,
        poses: PoseRefinement | None = None,
        ranks: Ranks | None = None,
        cache: dict[str, Any] | None = None,
        resume: dict[str, Any] | None = None,
    ) -> None:
        self._options = options = (options or LoopOptions()).settled_options(protocol)
        recipe, method = recipe or Recipe(), Method.of(method)
        recipe.validate()
        self._ranks = ranks = ranks or Ranks()
        self._capture, self._views, self._loss = capture, capture.train_views, loss
        self.total_steps, self._finest, device = total_steps, min(levels), torch.device(device)
        self._random_background, self.background = _background(capture, options, protocol)
        self._halvings = self._choose_halvings(max(levels), protocol)
        self._cameras = [view.camera.scaled(1 / self._finest) for view in self._views]
        self._draws = Draws(len(self._views), levels, seed)
        self.images = ImageCache(
            self._views,
            [level << halving for level in levels for halving in range(self._halvings + 1)],
            device,
            ranks_on_host=ranks.on_host,
            depth=loss is not None or bool(options.depth_weight),
            **cache or {},
        )
        if self.images.capacity == len(self._views):  # decode while the rest is set up
            for position in range(len(self._views)):
                self.images.prefetch(self._draws[position].view)

        read = partial(self.images.get, level=self._finest)
        starter = Starter(capture, self._cameras, read, options, protocol)
        if resume is None and options.init_from is not None:
            start = start_from(options.init_from, capture, self._cameras, method, recipe.sh_degree)
        if resume is not None:
            start, outset = starter.resumed(resume)
        else:
            start, outset = starter.seeded(recipe, seed) if start is None else starter.given(start)
        self._outset, self.notes = outset, starter.notes
        self._sky = {
            view: torch.from_numpy(it).to(device) for view, it in starter.sky_masks.items()
        }
        if outset.origin == "trained" and options.num_downscales is None:
            self._halvings = 0  # small images would undo its detail
        self.fitter = Fitter(
            start.to(device),
            self._cameras,
            method,
            recipe,
            total_steps,
            seed=seed,
            strategy=strategy,
            protocol=protocol.scaled(capture.scale),
            white_background=not self._random_background and self.background == _WHITE,
            coarsest=max(levels) / self._finest / options.train_subpixels,
            random_start=outset.origin == "random",
            reduce=ranks.sum if ranks.count > 1 else None,
            reserved_bytes=self.images.bytes_to_come(),
            landmarks=outset.landmarks,
            clear_air=bool(options.clear_air) and outset.origin != "random",
            budget=outset.budget,
        )

        self.poses = self.exposures = self._grids = None
        if poses is not None:
            photos, points = [view.photo_index for view in self._views], outset.landmarks
            self.poses = Poses(poses, options.pose_lr, self._cameras, photos, points, ranks)
        if options.use_bilateral_grid:
            count = len(self._views)
            self._grids = Grids(options.grid_shape, options.grid_lr, count, device, ranks)
        # A gain would also change the background that shows through a photo with alpha.
        elif options.learn_exposure and not any(photo.has_alpha for photo in capture.train):
            self.exposures = Exposures(capture, total_steps, device, ranks)

    def _choose_halvings(self, coarsest: int, protocol: Protocol) -> int:
        """How many times the resolution doubles. Refuses sizes that cannot be trained on."""
        halvings, subpixels = self._options.num_downscales, self._options.train_subpixels
        smallest = min(self._views, key=lambda view: min(view.camera.width, view.camera.height))
        side = min(smallest.camera.width, smallest.camera.height)
        if halvings is None:
            affordable = sum(side // (coarsest << n) >= _SMALLEST_START for n in (1, 2))
            halvings = affordable if protocol.recipe == "ours" else 0
        if side < (level := coarsest << halvings):
            raise CaptureError(f"{smallest.photo.path} has no pixels left at level {level}")
        try:
            for view in self._views if subpixels > 1 else ():
                view.camera.scaled(subpixels).validate()
        except ValueError as error:
            raise CaptureError(f"train_subpixels is too high: {error}") from error
        return halvings

    def step(self) -> tuple[Tensor, int]:
        """Train on this rank's next view. Returns the loss, still on the device, and the pixels."""
        step, ranks, subpixels = self.fitter.steps_done, self._ranks, self._options.train_subpixels
        position = step * ranks.count + ranks.rank
        index, level, random_colour = self._draws[position]
        target = self.images.get(index, level << self._halvings_at(step))
        if not self.images.complete:
            for ahead in range(1, 2 * self.images.workers + 1):
                self.images.prefetch(self._draws[position + ahead * ranks.count].view)
        background = random_colour if self._random_background else self.background

        camera, photo = target.camera, self._views[index].photo_index
        corrections: list[Correction] = []
        if self.poses:
            pose = self.poses.adam.row(photo)
            camera = self.poses.apply(pose, camera)
        if subpixels > 1:
            camera = camera.scaled(subpixels)
            corrections.append(Differentiated(partial(average_down, side=subpixels)))
        exposing = self.exposures.correction(index, target, step) if self.exposures else None
        if self._grids:
            grid = self._grids.adam.row(index)
            corrections.append(Differentiated(partial(self._grids.apply, grid)))

        objective = Corrected(self._objective(target, index, background, exposing), corrections)
        loss = self.fitter.minimise(self._guided(objective, target, index), camera, background)

        if self.exposures and exposing:
            self.exposures.keep(index, exposing)
        visits = self.total_steps * ranks.count / len(self._views)
        factor = rate_factor(step / self.total_steps, visits)
        if self.poses:
            self.poses.step(photo, pose, factor)
        if self._grids:
            self._grids.step(index, grid, factor)
        return loss, camera.width * camera.height

    def _objective(
        self, target: Target, index: int, background: Colour, exposing: Exposing | None
    ) -> Objective:
        if (loss := self._loss) is None:
            photometric = self.fitter.photometric(target.image, background, target.mask)
            return replace(photometric, gains=exposing.gains) if exposing else photometric
        own = InPython(
            lambda image, scene: loss(image, scene, target, index, background), self.fitter.method
        )
        return Corrected(own, [exposing] if exposing else [])

    def _guided(self, objective: Objective, target: Target, index: int) -> Objective:
        """Draws the scene's depth to the measured one, and away from where the sky is."""
        outset, weight = self._outset, self._options.depth_weight
        if target.depth is not None and outset.has_depth and weight:
            objective = DepthGuided(objective, target.depth, weight)
        if outset.sky_distance and index in self._sky and self.fitter.steps_done % _SKY_EVERY == 0:
            far = self._sky[index] * (_BEYOND_THE_DOME * outset.sky_distance)
            objective = DepthGuided(objective, far, _SKY_WEIGHT)
        return objective

    def _halvings_at(self, step: int) -> int:
        doublings = step / self.total_steps * FULL_RUN / self._options.resolution_schedule
        return max(0, self._halvings - int(doublings))

    def work(self, step: int) -> tuple[float, float]:
        """A forecast of a step to come: the pixels that it draws, and the Gaussians it has."""
        plan, done, count = self.fitter.plan, self.fitter.steps_done, len(self.fitter)
        camera, side = (
            self._cameras[0],
            self._options.train_subpixels / 2 ** self._halvings_at(step),
        )
        growing = plan.rounds.stop - done if plan.recipe.densify else 0
        if growing > 0:  # the papers' cap is only the memory, which few scenes fill
            final = max(min(plan.cap, self.fitter.budget), count)
            count += round((final - count) * math.sqrt(min(max(step - done, 0) / growing, 1)))
        return camera.width * camera.height * side**2, count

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
            "outset": self._outset.packed(),
            **{name: table.state_dict() for name, table in self._tables().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, now = state["cameras"]["viewmats"], pack_cameras(self._cameras)["viewmats"]
        if saved.shape != now.shape or not torch.allclose(saved, now, atol=1e-3):
            raise CaptureError(
                f"The checkpoint was trained on other cameras ({len(saved)}) than the dataset now "
                f"gives ({len(now)}). Resume with the same data and the same parser flags."
            )
        self.fitter.load_state_dict(state["fitter"])
        for name, table in self._tables().items():
            if state.get(name):
                table.load_state_dict(state[name])

    def _tables(self) -> dict[str, RowAdam | Exposures]:
        """What is learned about each photo, by its key in a checkpoint."""
        corrections = {"poses": self.poses, "exposures": self._grids}
        rows = {name: each.adam for name, each in corrections.items() if each}
        return rows | ({"gains": self.exposures} if self.exposures else {})


def _background(capture: Capture, options: LoopOptions, protocol: Protocol) -> tuple[bool, Colour]:
    """Whether to train on random colours, and the colour to use otherwise and afterwards."""
    choice, own = options.background_color, capture.background
    if choice in ("white", "black"):
        return False, _WHITE if choice == "white" else _BLACK
    if choice == "random":
        return True, own or _VIEWER_GREY
    has_alpha = any(photo.has_alpha for photo in capture.train)
    return own is None and has_alpha and protocol.recipe == "ours", own or _BLACK
