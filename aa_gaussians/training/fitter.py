"""The training loop's body, for every method: steps, schedules and densification."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.memory import available_bytes
from aa_gaussians.native.rasterizer import Rasterizer
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.training.initialise import camera_to_world
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.recipe import FULL_RUN, Recipe, Schedule
from aa_gaussians.training.step import Correct, FusedStep, Reduce
from aa_gaussians.training.strategies import mcmc
from aa_gaussians.training.strategies.adaptive import densify, reset_opacity

_BETA1, _BETA2 = 0.9, 0.999  # as in cuda/math/update.h
_FIRST_DENSIFICATION, _RESET_EVERY, _SH_EVERY = 500, 3_000, 1_000  # steps of a full run
_RATES_EVERY, _SORT_EVERY = 100, 500  # actual steps
_FINAL_MEANS_LR = 0.01
_FULL_CAP_AT = 0.8  # of the way through densification
_RATIO_WEIGHT = 0.01  # splatfacto applies 0.1 on every tenth step
# MCMC's noise and scale penalty have units of length, and were tuned on scenes about this large.
_MCMC_EXTENT = 5.0
# Parameters and moments, their copy while densifying, the rasterizer's scratch, and room to spare.
_BYTES_PER_GAUSSIAN = 2_500


class Fitter:
    """Fits Gaussians to images, one view a step, on the scene's device.

    `cameras` are the training views at the finest level, and the coarsest level is `coarsest`
    times smaller. `reduce` sums a tensor in place over all ranks, which stay identical if they
    share a seed. A trained scene (one with a `method`) that is not densified keeps its SH degree.
    """

    def __init__(
        self,
        scene: Gaussians,
        cameras: Sequence[Camera],
        method: Method,
        recipe: Recipe,
        total_steps: int,
        seed: int = 0,
        as_published: bool = False,
        white_background: bool = False,
        reduce: Reduce | None = None,
        coarsest: float = 1.0,
        random_start: bool = False,
    ) -> None:
        scene.validate()
        self.method, self.device, self.steps_done = method, scene.means.device, 0
        self._seed, self._reduce, self._coarsest = seed, reduce, coarsest
        self._white_background, self._as_published = white_background, as_published
        self._rasterizer = Rasterizer(self.device)
        self._cameras = camera_table(cameras).to(self.device)
        self._schedule = Schedule(total_steps, round(self._sum_over_ranks(1.0)))
        views = total_steps * self._schedule.ranks
        self.settings = recipe.settled(method.name, as_published, views, random_start)
        self._adds_sh = self.settings.densify or scene.method is None
        self._extent = _extent(cameras, None if as_published else scene.means)
        self._cap = self._choose_cap(cameras, len(scene))

        if len(scene) > self._cap:
            scene = scene[torch.randperm(len(scene), generator=self._generator())[: self._cap]]
        if self._uses_mcmc:
            opacities = torch.full_like(scene.opacities, mcmc.INITIAL_OPACITY)
            scene = replace(scene, scales=scene.scales * mcmc.INITIAL_SHRINK, opacities=opacities)
        parameters = Parameters.of(scene)
        self._adopt(parameters.in_morton_order() if self.settings.densify else parameters)
        self._refresh_rates()

    def __len__(self) -> int:
        return len(self._parameters)

    def step(
        self,
        camera: Camera,
        target: Tensor,
        background: Sequence[float],
        mask: Tensor | None = None,
        correct: Correct | None = None,
    ) -> Tensor:
        """Train on one view, and return the loss without waiting for it.

        See `photometric_loss` for `target` and `mask`. `correct` maps the image before the loss.
        Its parameters, and whatever `camera.viewmat` was computed from, receive gradients.
        """
        self._step.optimizer.set(**self.update())
        weight = self.settings.ssim_lambda
        loss = self._step(camera, self.method, target, background, mask, weight, correct)
        self.steps_done += 1
        self._maintain()
        return loss

    def scene(self) -> Gaussians:
        """The Gaussians as they stand. Some tensors are the ones that training changes."""
        return self._parameters.scene(self.method)

    def finite(self) -> bool:
        return bool(self._parameters.finite_rows().all())

    def drop_non_finite(self) -> int:
        """Remove the Gaussians that have a non-finite value, and count them."""
        rows = self._parameters.finite_rows().nonzero()[:, 0]
        dropped = len(self) - len(rows)
        if dropped:
            self._adopt(self._parameters.take(rows))
        return dropped

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs. Random numbers come from the seed and the step."""
        return {
            "parameters": vars(self._parameters).copy(),
            "method": asdict(self.method),
            "steps_done": self.steps_done,
            "seed": self._seed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def moved(item: Any) -> Any:
            if isinstance(item, Tensor):
                return item.to(self.device, copy=True)
            return {name: moved(value) for name, value in item.items()}

        self.steps_done, self._seed = state["steps_done"], state["seed"]
        parameters = Parameters(**moved(state["parameters"]))
        cap = self.settings.max_gaussians
        if cap is not None and len(parameters) > cap:
            by_opacity = parameters.values["opacities"].argsort(descending=True, stable=True)
            parameters = parameters.take(by_opacity[:cap].sort().values)
        self._adopt(parameters)

    def update(self) -> dict[str, Any]:
        """The optimizer's settings for the next step, as cuda/api.h's Update has them."""
        s, step, ranks = self.settings, self.steps_done + 1, self._schedule.ranks
        progress = min(step / self._schedule.total, 1.0)
        reach = self._extent * _FINAL_MEANS_LR**progress
        means_lr, noise = s.means_lr * reach, mcmc.NOISE_RATE * reach
        late = s.final_lr_factor ** max(2 * progress - 1, 0.0)
        others = (s.rotation_lr, s.scale_lr, s.opacity_lr, s.colour_lr, s.sh_lr)
        # Adam's square-root rule: a batch of views has less noise, and takes a longer step.
        scale = math.sqrt(ranks) / (1 - _BETA1**step)
        per_gaussian = ranks / max(len(self), 1)  # gradients are summed over ranks, not averaged
        unit = _MCMC_EXTENT / self._extent
        return {
            "rates": [scale * means_lr, *(scale * late * rate for rate in others)],
            "second_correction": 1 / (1 - _BETA2**step),
            "opacity_decay": s.opacity_decay * per_gaussian,
            "scale_decay": s.scale_decay * unit * per_gaussian / 3,
            "ratio_decay": _RATIO_WEIGHT * per_gaussian * s.use_scale_regularization,
            "max_ratio": s.max_gauss_ratio,
            "noise": noise * unit**2 * math.sqrt(ranks) * self._uses_mcmc,
            "seed": self._step_seed(),
        }

    @property
    def _uses_mcmc(self) -> bool:
        return self.settings.densify and self.settings.strategy == "mcmc"

    def _adopt(self, parameters: Parameters) -> None:
        self._step = FusedStep(self._rasterizer, parameters, self._reduce)
        self._parameters = parameters

    def _refresh_rates(self) -> None:
        rates = sampling_rates(self._parameters.values["means"], self._cameras)
        rates[1] /= self._coarsest
        self._parameters.rates.copy_(rates)

    def _maintain(self) -> None:
        s, schedule, step = self.settings, self._schedule, self.steps_done
        parameters = self._parameters
        degree = min(step // schedule.at(_SH_EVERY), s.sh_degree)
        if self._adds_sh and parameters.values["sh"].shape[1] < (degree + 1) ** 2:
            parameters = parameters.with_sh_degree(degree)

        first, reset_every = schedule.at(_FIRST_DENSIFICATION), schedule.at(_RESET_EVERY)
        densifying = s.densify and len(self) > 0 and step < schedule.at(s.stop_split_at)
        if densifying and step > first and step % schedule.interval == 0:
            parameters = self._densified(parameters, prune_large=step > reset_every)
            if step % _SORT_EVERY < schedule.interval:
                parameters = parameters.in_morton_order()
        changed = parameters is not self._parameters
        if changed:
            self._adopt(parameters)
        if changed or step % _RATES_EVERY == 0 or step == schedule.total:
            self._refresh_rates()

        resets = densifying and s.strategy == "adaptive" and s.reset_opacity
        if resets and (step % reset_every == 0 or (self._white_background and step == first)):
            reset_opacity(parameters, self.method)

    def _densified(self, parameters: Parameters, prune_large: bool) -> Parameters:
        if self._uses_mcmc:
            # A short run has fewer rounds, and grows as much in all.
            rounds = 100 * self._schedule.total / (FULL_RUN * self._schedule.interval)
            count = math.ceil(len(self) * mcmc.GROWTH ** (1 / min(max(rounds, 0.25), 1)))
            return mcmc.relocate(parameters, min(count, self._cap), self._generator())
        settings, cap = self.settings, self._cap
        if not self._as_published:
            # Room is let out gradually, so that fine detail, which asks for it last, gets some.
            progress = self.steps_done / self._schedule.at(settings.stop_split_at)
            cap = int(cap * min(math.sqrt(progress / _FULL_CAP_AT), 1))
        return densify(parameters, settings, self._extent, cap, prune_large, self._generator())

    def _step_seed(self) -> int:
        return hash((self._seed, self.steps_done)) % 2**32  # a hash of integers is never salted

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._step_seed())

    def _sum_over_ranks(self, value: float) -> float:
        total = torch.tensor([value], dtype=torch.float64, device=self.device)
        if self._reduce is not None:
            self._reduce(total)
        return total.item()

    def _choose_cap(self, cameras: Sequence[Camera], initial_count: int) -> int:
        if self.settings.max_gaussians is not None:
            return self.settings.max_gaussians
        if not self.settings.densify:
            return initial_count
        # A soft minimum, as ranks can only add: it is never above the smallest device's figure.
        fits = max(available_bytes(self.device) / _BYTES_PER_GAUSSIAN, 1.0)
        cap = int(self._sum_over_ranks(fits**-8) ** (-1 / 8))
        if self._as_published and not self._uses_mcmc:
            return cap
        return min(cap, max(_budget(cameras), 3 * initial_count))


def scene_from_state(state: dict[str, Any]) -> Gaussians:
    return Parameters(**state["parameters"]).scene(Method(**state["method"]))


def _budget(cameras: Sequence[Camera]) -> int:
    """A Gaussian for every 200 training pixels, and up to ten times that for a small capture."""
    pixels = sum(camera.width * camera.height for camera in cameras)
    return min(max(pixels // 200, min(pixels // 20, 100_000)), 3_000_000)


def _extent(cameras: Sequence[Camera], means: Tensor | None) -> float:
    """The papers' measure is the cameras' spread, which is too small if they all face one way."""
    positions = camera_to_world(cameras)[:, :3, 3]
    spread = 1.1 * (positions - positions.mean(0)).norm(dim=1).max().item()
    if means is not None and len(means):
        spread = max(spread, (means.cpu() - positions.mean(0)).norm(dim=1).median().item())
    return spread or 1.0
