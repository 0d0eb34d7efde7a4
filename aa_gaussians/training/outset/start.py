"""Chooses the Gaussians that a run starts from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_cache import Target
from aa_gaussians.captures.listing import Note
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.protocol import Protocol
from aa_gaussians.training import sizing
from aa_gaussians.training.initialise import camera_to_world, initial_gaussians
from aa_gaussians.training.loop_options import LoopOptions
from aa_gaussians.training.outset.glimpses import Glimpse, evenly
from aa_gaussians.training.outset.sky import SkyFinder
from aa_gaussians.training.outset.surfaces import Depths, Surfaces
from aa_gaussians.training.recipe import Recipe
from aa_gaussians.training.state import scene_from_state
from aa_gaussians.upright import up_direction

_MOST_LANDMARKS, _SAMPLED_VIEWS = 20_000, 24
_BLENDER_HALF_SIDE = 1.3
_SEEDED, _LEAST_FOUND = 0.6, 0.15
"""Shares of the budget: all seeds, and at least those from depth. The rest is room to divide."""
_MOST_FOUND = 300_000  # more would only repeat the pixels of the small copies that they come from
_ENOUGH_SEEDS = 1_000  # with fewer from depth and none of the capture's, the start is random
_OWN_SKY = 10  # viewing distances, beyond which a given scene has a sky to keep clear
_OPACITY, _SHRINK = 0.3, 0.7  # seeds that lie on surfaces need not begin as a haze


@dataclass(frozen=True)
class Outset:
    """What the start settles for the whole run. A checkpoint keeps it, so none is sought twice."""

    origin: Literal["points", "random", "trained"]
    landmarks: Tensor  # [N, 3]: a sample of the first means, without the sky's
    budget: int
    sky_distance: float | None = None
    has_depth: bool = False  # whether the capture's depth maps are to be trusted

    def packed(self) -> dict[str, Any]:
        keys = ("origin", "landmarks", "budget", "sky_distance", "has_depth")
        return {key: getattr(self, key) for key in keys}


class Starter:
    """`cameras` are the training views', and `read` gives the photo of one."""

    def __init__(
        self,
        capture: Capture,
        cameras: Sequence[Camera],
        read: Callable[[int], Target],
        options: LoopOptions,
        protocol: Protocol,
    ) -> None:
        self._capture, self._cameras = capture, cameras
        self._options, self._protocol = options, protocol
        self._points, self._colours = (None, None) if options.random_init else capture.seed_points()
        sample = None if self._points is None else _sample(self._points).numpy()
        glimpses = cache(lambda view: Glimpse.of(read(view)))
        self._surfaces = Surfaces(cameras, glimpses, sample, capture.viewing_distance)
        self._sky = SkyFinder(glimpses, len(cameras), sample, up_direction(cameras).numpy())
        self.notes: list[Note] = []
        self.sky_masks: dict[int, np.ndarray] = {}

    def resumed(self, state: dict[str, Any]) -> tuple[Gaussians, Outset]:
        scene = scene_from_state(state["fitter"])
        if stored := state.get("outset"):
            outset = Outset(**stored)
        else:  # format 1, which started from the capture's points or from random ones
            points = scene.means[:0] if self._points is None else self._points
            budget = max(sizing.budget(self._cameras, len(points), self._protocol), len(scene))
            origin: Any = "points" if len(points) else "random"
            outset = Outset(origin, _sample(points if len(points) else scene.means), budget)
        if outset.sky_distance is not None:
            self.sky_masks = self._sky.masks()
        return scene if outset.origin == "trained" else replace(scene, method=None), outset

    def given(self, scene: Gaussians) -> tuple[Gaussians, Outset]:
        budget = max(sizing.budget(self._cameras, len(scene), self._protocol), len(scene))
        origin: Any = "points" if scene.method is None else "trained"
        landmarks = _sample(scene.means if self._points is None else self._points)
        outset = Outset(origin, landmarks, budget, has_depth=bool(self._measured()))
        if self._options.find_sky and self._sky.is_outdoors():
            self.sky_masks = self._sky.masks()
            positions = camera_to_world(self._cameras)[:, :3, 3].float()
            farthest = float((scene.means.cpu() - positions.mean(dim=0)).norm(dim=1).max())
            if farthest > _OWN_SKY * self._capture.viewing_distance:
                outset = replace(outset, sky_distance=farthest)
        return scene, outset

    def seeded(self, recipe: Recipe, seed: int) -> tuple[Gaussians, Outset]:
        """From the capture's points and, in a run that may add Gaussians, from its photos."""
        cameras, options, points, colours = (
            self._cameras,
            self._options,
            self._points,
            self._colours,
        )
        measured, ours = self._measured(), self._protocol.recipe == "ours"
        if recipe.densify and options.find_sky and self._sky.is_outdoors():
            self.sky_masks = self._sky.masks()
        shown, sky = self._share_shown() if ours else 1.0, self._sky.share(self.sky_masks)
        own = 0 if points is None else len(points)
        budget = sizing.budget(cameras, own, self._protocol, shown, sky)
        if recipe.densify and not options.random_init and (options.stereo_seeds or measured):
            depths = measured or self._surfaces.by_stereo(self.sky_masks)
            cap = recipe.max_gaussians or budget
            points, colours = self._with_more_points(depths, cap, min(cap, budget), seed)
            source = "the depth maps" if measured else "stereo between the photos"
            if points is not None:
                self.notes.append(Note(f"Seeds: {len(points):,}, with those from {source}"))

        papers_cube = not ours and self._capture.is_blender
        half_side = _BLENDER_HALF_SIDE * self._capture.scale if papers_cube else None
        scene = initial_gaussians(cameras, points, colours, seed, half_side)
        if ours and points is not None:
            scene.opacities.fill_(_OPACITY)
            scene.scales *= _SHRINK
        if not ours:
            budget = sizing.budget(cameras, len(scene), self._protocol)
        origin: Any = "random" if points is None else "points"
        outset = Outset(origin, _sample(scene.means), budget, has_depth=bool(measured))
        return self._under_the_sky(scene, outset) if self.sky_masks else (scene, outset)

    def _share_shown(self) -> float:
        views = evenly(len(self._cameras), _SAMPLED_VIEWS)
        return float(np.mean([self._surfaces.glimpses(view).valid.mean() for view in views]))

    def _measured(self) -> Depths:
        """Some of the capture's depth maps, if it has any and they fit its poses."""
        views = enumerate(self._capture.train_views)
        with_depth = [index for index, view in views if view.photo.depth_path is not None]
        depths = self._surfaces.measured(with_depth) if self._options.depth_weight else {}
        if depths and not self._surfaces.are_consistent(depths):
            text = (
                "The depth maps are left out, as they do not agree on where surfaces are. "
                "If they are measured, the parser's --depth-unit-scale-factor may be wrong."
            )
            self.notes.append(Note(text, warning=True))
            return {}
        return depths

    def _with_more_points(
        self, depths: Depths, cap: int, budget: int, seed: int
    ) -> tuple[Tensor | None, Tensor | None]:
        own = torch.zeros(0, 3) if self._points is None else self._points
        tints = torch.full_like(own, 0.5) if self._colours is None else self._colours
        wanted = int(max(_SEEDED * budget - len(own), _LEAST_FOUND * budget))
        wanted = min(wanted, _MOST_FOUND)
        found, colours = map(torch.from_numpy, self._surfaces.seeds(depths, wanted, seed))
        if not len(own) and len(found) < min(_ENOUGH_SEEDS, wanted):
            return None, None
        order = torch.randperm(len(own), generator=torch.Generator().manual_seed(seed))
        kept = order[: max(int(_SEEDED * cap), 1)].sort().values
        return torch.cat([own[kept], found]), torch.cat([tints[kept], colours])

    def _under_the_sky(self, scene: Gaussians, outset: Outset) -> tuple[Gaussians, Outset]:
        positions = camera_to_world(self._cameras)[:, :3, 3]
        dome, distance = self._sky.dome(self.sky_masks, np.vstack([outset.landmarks, positions]))
        self.notes.append(Note(f"Sky: in {len(self.sky_masks):,} photos, and drawn far away"))
        both: Any = {k: torch.cat([v, getattr(dome, k)]) for k, v in scene.tensors().items()}
        return Gaussians(**both), replace(outset, sky_distance=distance)


def _sample(points: Tensor) -> Tensor:
    return points[:: len(points) // _MOST_LANDMARKS + 1].detach().cpu().clone()
