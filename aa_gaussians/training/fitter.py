"""`Fitter`: trains Gaussians on one view at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import NEAR, Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.native.memory import available_bytes
from aa_gaussians.native.rasterizer import Rasterizer
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.training import sizing
from aa_gaussians.training.fog import ClearAir
from aa_gaussians.training.initialise import thinned
from aa_gaussians.training.objectives import InPython, Loss, Objective, Photometric
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.recipe import Recipe, Settled
from aa_gaussians.training.schedule import FULL_RUN, Event, Moment, Plan
from aa_gaussians.training.state import pack_method, pack_parameters, unpack_parameters
from aa_gaussians.training.step import FusedStep, Reduce
from aa_gaussians.training.strategies import Adaptive, Mcmc, Strategy

_STRATEGIES: dict[str, type[Strategy]] = {"adaptive": Adaptive, "mcmc": Mcmc}
_BETA1 = 0.9  # Adam's
_SH_EVERY = 1_000  # steps of a full run
_RATES_EVERY, _SORT_EVERY = 100, 500  # actual steps
_USUAL_SIZE = 0.005  # of the extent: a Gaussian whose mean moves at the plain rate
_CLEARED_UNTIL = 27_000  # a step of a full run
_RATIO_WEIGHT = 0.01  # splatfacto applies 0.1 on every tenth step
# MCMC's noise and scale penalty have units of length, and were tuned on scenes about this large.
_MCMC_EXTENT = 5.0


class Fitter:
    """Fits Gaussians to images, one view a step, on the scene's device.

    `cameras` are the training views at the finest level, and the coarsest level is `coarsest`
    times smaller. `strategy` replaces the one that the recipe names. `reduce` sums a tensor in
    place over all ranks, which stay identical if they share a seed. `reserved_bytes` of the
    device's free memory are left for the caller. A trained scene (one with a `method`) that is
    not densified keeps its SH degree. `landmarks` are points on the scene's surfaces, by default
    its means: they set its length and, with `clear_air`, how far the air before a camera is empty.
    `budget` replaces the default cap.
    """

    def __init__(
        self,
        scene: Gaussians,
        cameras: Sequence[Camera],
        method: MethodName | Method,
        recipe: Recipe,
        total_steps: int,
        *,
        seed: int = 0,
        strategy: Strategy | None = None,
        protocol: Protocol = OURS,
        white_background: bool = False,
        random_start: bool = False,
        coarsest: float = 1.0,
        reduce: Reduce | None = None,
        reserved_bytes: int = 0,
        landmarks: Tensor | None = None,
        clear_air: bool = False,
        budget: int | None = None,
    ) -> None:
        scene.validate()
        if total_steps < 1 or not cameras:
            raise ValueError(
                f"Fitter needs a step and a camera, not {total_steps} and {len(cameras)}"
            )
        self.method, self.device, self.steps_done = Method.of(method), scene.means.device, 0
        self._seed, self._reduce, self._coarsest = seed, reduce, coarsest
        self._rasterizer = Rasterizer(self.device)
        self._cameras = camera_table(cameras).to(self.device)
        ranks = round(self._sum_over_ranks(1.0))
        views, trained = total_steps * ranks, scene.method is not None
        if trained:  # it has no way to make up, and a short run's rates would shake it
            views = max(views, FULL_RUN)
        settled = recipe.settled(self.method, protocol, views, len(cameras), random_start)
        landmarks = scene.means if landmarks is None else landmarks
        self.strategy = strategy or _STRATEGIES[settled.strategy]()
        self.budget = budget or max(sizing.budget(cameras, len(scene), protocol), len(scene))
        self.plan = Plan(
            settled,
            self.method,
            protocol,
            total_steps,
            ranks,
            sizing.extent(cameras, landmarks, protocol),
            max(float(camera.K.diagonal()[:2].max()) for camera in cameras),
            self._choose_cap(settled, protocol, len(scene), cameras, reserved_bytes),
            white_background,
            len(cameras),
        )
        self.schedule = self._schedule(adds_sh=settled.densify or not trained)
        if clear_air and settled.densify:
            every = 2 * self.plan.rounds.step
            steps = range(every, self.plan.at(_CLEARED_UNTIL), every)
            self.schedule.insert(0, Event(ClearAir(cameras, landmarks.cpu()), steps))

        scene = thinned(scene, self.plan.cap, self._generator())
        if settled.densify and not trained:
            scene = self.strategy.start(scene)
        parameters = Parameters.of(scene)
        self._adopt(parameters.in_morton_order() if settled.densify else parameters)
        self._refresh_rates()

    def _schedule(self, adds_sh: bool) -> list[Event]:
        """All that happens between steps, in order. Sampling rates follow any new Gaussians."""
        plan, events = self.plan, []
        if adds_sh:
            every = plan.at(_SH_EVERY)
            events.append(Event(_add_sh_degree, range(every, plan.steps + 1, every)))
        if plan.recipe.densify:
            events += self.strategy.schedule(plan)
            sorts = {step for step in plan.rounds if step % _SORT_EVERY < plan.rounds.step}
            events.append(Event(_sort_in_space, sorts))
        return events

    def __len__(self) -> int:
        return len(self._parameters)

    def step(
        self,
        camera: Camera,
        target: Tensor,
        background: Sequence[float] = (0.0, 0.0, 0.0),
        mask: Tensor | None = None,
    ) -> Tensor:
        """Train on one photo, and return the loss without waiting for the device.

        `target` is float32 RGB, uint8 RGB, or uint8 straight RGBA to be laid over `background`.
        Pixels where `mask` is False are left out. Whatever `camera.viewmat` was computed from
        receives gradients.
        """
        return self.minimise(self.photometric(target, background, mask), camera, background)

    def step_on(
        self, loss: Loss, camera: Camera, background: Sequence[float] = (0.0, 0.0, 0.0)
    ) -> Tensor:
        """Train on `loss(image, scene)`, which is written in torch, and return its value."""
        return self.minimise(InPython(loss, self.method), camera, background)

    def photometric(
        self, target: Tensor, background: Sequence[float], mask: Tensor | None
    ) -> Photometric:
        """The recipe's own objective for a photo."""
        recipe = self.plan.recipe
        return Photometric(target, background, mask, recipe.ssim_lambda, recipe.l2_lambda)

    def minimise(self, objective: Objective, camera: Camera, background: Sequence[float]) -> Tensor:
        """One step on any objective, and then whatever the schedule has next."""
        self._step.optimizer.set(**self.optimizer_settings())
        camera = self.plan.protocol.camera_for(self.method, camera)
        loss = self._step(camera, self.method, background, objective)
        self.steps_done += 1
        self._follow_schedule()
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
            "parameters": pack_parameters(self._parameters),
            "method": pack_method(self.method),
            "strategy": self.strategy.state_dict(),
            "steps_done": self.steps_done,
            "seed": self._seed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def moved(item: Any) -> Any:
            if isinstance(item, Tensor):
                return item.to(self.device, copy=True)
            return {name: moved(value) for name, value in item.items()}

        self.steps_done, self._seed = state["steps_done"], state["seed"]
        if state.get("strategy"):
            self.strategy.load_state_dict(state["strategy"])
        parameters = unpack_parameters(moved(state["parameters"]))
        cap = self.plan.recipe.max_gaussians
        if cap is not None and len(parameters) > cap:
            by_opacity = parameters.values["opacities"].argsort(descending=True, stable=True)
            parameters = parameters.take(by_opacity[:cap].sort().values)
        self._adopt(parameters)

    def optimizer_settings(self) -> dict[str, Any]:
        """Those of the next step, as cuda/api.h's Update has them."""
        plan, step = self.plan, self.steps_done + 1
        r, ranks = plan.recipe, plan.ranks
        progress = min(step / plan.steps, 1.0)
        late = 1 + (r.final_lr_factor - 1) * max(2 * progress - 1, 0.0)
        reach = plan.extent * r.means_lr_decay**progress * late
        others = (r.rotation_lr, r.scale_lr, r.opacity_lr, r.colour_lr, r.sh_lr)
        # Adam's square-root rule: a batch of views has less noise, and takes a longer step.
        scale = math.sqrt(ranks) / (1 - _BETA1**step)
        per_gaussian = ranks / max(len(self), 1)  # gradients are summed over ranks, not averaged
        unit = _MCMC_EXTENT / plan.extent
        return {
            "rates": [scale * r.means_lr * reach, *(scale * late * rate for rate in others)],
            "betas": (_BETA1, r.adam_beta2),
            "second_correction": 1 / (1 - r.adam_beta2**step),
            "opacity_decay": r.opacity_decay * per_gaussian,
            "scale_decay": r.scale_decay * unit * per_gaussian / 3,
            "ratio_decay": _RATIO_WEIGHT * per_gaussian * r.use_scale_regularization,
            "max_ratio": r.max_gauss_ratio,
            "noise": self.strategy.noise * reach * unit**2 * math.sqrt(ranks) * r.densify,
            "seed": self._step_seed(),
            "sparse": r.sparse_adam,
            "size_power": r.means_lr_by_size,
            "log_size": math.log(_USUAL_SIZE * plan.extent),
        }

    def _follow_schedule(self) -> None:
        step, parameters = self.steps_done, self._parameters
        if len(self) and (due := [event for event in self.schedule if step in event.after]):
            moment = Moment(self.plan, step, self._generator())
            for event in due:
                parameters = event.action(parameters, moment)
        changed = parameters is not self._parameters
        if changed:
            self._adopt(parameters)
        if changed or step % _RATES_EVERY == 0 or step == self.plan.steps:
            self._refresh_rates()

    def _adopt(self, parameters: Parameters) -> None:
        self._step = FusedStep(self._rasterizer, parameters, self._reduce)
        self._parameters = parameters
        # A grown scene asks for larger blocks than any that the allocator has kept.
        if self.device.type == "cuda" and (
            torch.cuda.memory_reserved(self.device) > 3 * torch.cuda.memory_allocated(self.device)
        ):
            torch.cuda.empty_cache()

    def _refresh_rates(self) -> None:
        protocol = self.plan.protocol
        rates = sampling_rates(
            self._parameters.values["means"],
            self._cameras,
            protocol.near or NEAR,
            filter_unseen=protocol.recipe == "ours" or self.method.filter != "adaptive",
        )
        rates[1] /= self._coarsest
        self._parameters.rates.copy_(rates)

    def _step_seed(self) -> int:
        return hash((self._seed, self.steps_done)) % 2**32  # a hash of integers is never salted

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._step_seed())

    def _sum_over_ranks(self, value: float) -> float:
        total = torch.tensor([value], dtype=torch.float64, device=self.device)
        if self._reduce is not None:
            self._reduce(total)
        return total.item()

    def _choose_cap(
        self,
        recipe: Settled,
        protocol: Protocol,
        initial_count: int,
        cameras: Sequence[Camera],
        reserved_bytes: int,
    ) -> int:
        if recipe.max_gaussians is not None:
            return recipe.max_gaussians
        if not recipe.densify:
            return initial_count
        free = available_bytes(self.device) - reserved_bytes
        if self.device.type == "cuda" and self.method.traits.rays and self.method.sort_per_pixel:
            pixels = max(camera.width * camera.height for camera in cameras)
            # Running out of memory says why, and a cap of nearly nothing would not.
            free -= min(pixels * sizing.RECORD_BYTES_PER_PIXEL, free // 2)
        # A soft minimum, as ranks can only add: it is never above the smallest device's figure.
        fits = max(free / sizing.BYTES_PER_GAUSSIAN, 1.0)
        cap = int(self._sum_over_ranks(fits**-8) ** (-1 / 8))
        if protocol.recipe == "papers" and recipe.strategy == "adaptive":
            return cap
        return min(cap, self.budget)


def _add_sh_degree(parameters: Parameters, moment: Moment) -> Parameters:
    degree = min(moment.step // moment.plan.at(_SH_EVERY), moment.plan.recipe.sh_degree)
    has_enough = parameters.values["sh"].shape[1] >= (degree + 1) ** 2
    return parameters if has_enough else parameters.with_sh_degree(degree)


def _sort_in_space(parameters: Parameters, moment: Moment) -> Parameters:
    return parameters.in_morton_order()
