"""A small scene put through every kernel, so that two back ends can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import TRAITS, Method
from aa_gaussians.native import backend
from aa_gaussians.native.backend import share
from aa_gaussians.native.loss import photometric_loss
from aa_gaussians.native.rasterizer import FIELDS, SCREEN_GRADIENTS, VIEW_GRADIENTS, Rasterizer
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates

BACKGROUND = (0.2, 0.5, 0.9)

_IN_VIEW, _BEHIND = 160, 40  # more than a block of GPU threads; then groups that nothing sees
_CHANNELS = 5
_MOST_ATTEMPTS = 4
_ONE_AS_SECOND_MOMENT = 0x3F80  # with it, Adam's step follows the gradient and not only its sign
Results = Iterator[tuple[str, Tensor]]


def random_scene(count: int, seed: int, size: float = 0.08, elongation: float = 0.7) -> Gaussians:
    """Overlapping Gaussians of varied shape around the origin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator, dtype=torch.float32)

    return Gaussians(
        means=0.6 * normal(3),
        quats=normal(4),
        scales=size * (elongation * normal(3)).exp(),
        opacities=(1.5 * normal()).sigmoid(),
        sh=normal(16, 3) * torch.tensor([1.0] + [0.15] * 15).float()[:, None],
        sampling_rates=30 * (0.3 * normal()).exp(),
    )


def awkward_camera(width: int = 53, height: int = 38) -> Camera:
    """Off-centre, with unequal focal lengths, and no multiple of a tile."""
    camera = Camera.look_at((1.2, -0.9, -3.0), (0.0, 0.0, 0.0), (0.1, -1.0, 0.0), 1, width, height)
    K = [[1.1 * width, 0, 0.43 * width], [0, 0.95 * width, 0.56 * height], [0, 0, 1]]
    return replace(camera, K=torch.tensor(K))


def relative_error(value: Tensor, expected: Tensor) -> float:
    return ((value.cpu().double() - expected).norm() / expected.double().norm()).item()


def trial(module: ModuleType, device: torch.device) -> dict[str, Tensor]:
    """Images, gradients and optimizer steps by name, as `module` computes them on `device`."""
    results = {}
    with backend.using(module), torch.device("cpu"):
        scene = random_scene(_IN_VIEW + _BEHIND, seed=0)
        scene.means[_IN_VIEW:, 2] -= 20
        scene, pinhole = scene.to(device), awkward_camera(36, 22)
        for policy, (method, camera) in _one_case_for_each_policy(pinhole).items():
            case = _Case(scene, camera, method)
            for name, tensor in (*case.differentiate(), *case.train()):
                results[f"{policy}: {name}"] = tensor.cpu()
        results |= {name: tensor.cpu() for name, tensor in _Case(scene, pinhole, Method()).others()}
    return results


def _one_case_for_each_policy(pinhole: Camera) -> dict[str, tuple[Method, Camera]]:
    cases = [(Method(name), pinhole) for name in TRAITS]
    for name in (name for name, traits in TRAITS.items() if traits.rays):
        cases.append((Method(name), replace(pinhole, projection="fisheye")))
        cases.append((Method(name, sort_per_pixel=False), pinhole))
        cases.append((Method(name, evaluate_3d=False), pinhole))
    by_policy: dict[str, tuple[Method, Camera]] = {}
    for method, camera in cases:
        by_policy.setdefault(method.policy(camera.projection), (method, camera))
    return by_policy


class _Case:
    def __init__(self, scene: Gaussians, camera: Camera, method: Method) -> None:
        self.scene, self.camera, self.device = scene, camera, scene.means.device
        self.fields = [getattr(scene, name) for name in FIELDS]
        self.size = (camera.height, camera.width)
        self.rasterizer = Rasterizer(self.device)
        self.view = self.rasterizer.view(camera, method, BACKGROUND)
        self._generator = torch.Generator().manual_seed(0)

    def differentiate(self) -> Results:
        """What `render` and `render_features` do."""
        r, count = self.rasterizer, len(self.scene)
        bound = r.scene(self.fields, self.scene.sampling_rates)
        parts = [self._noise(*self.size, *channels) for channels in ((3,), (), ())]
        values, blended = self._noise(count, _CHANNELS), self._noise(*self.size, _CHANNELS)
        features = r.features(values, blended)
        self._forward(bound, parts, keep=True, features=features)
        rgb, alpha, depth = parts
        yield from (("colour", rgb), ("alpha", alpha), ("features", blended))
        yield "depth", depth * alpha  # a ratio, which means little where alpha is small

        d_parts = [self._noise(*part.shape) for part in parts]
        d_parts[2] *= alpha
        d_fields = [self._noise(*field.shape) for field in self.fields]
        d_values, d_view = self._noise(*values.shape), self._noise(VIEW_GRADIENTS)
        d_screen = self._noise(count, SCREEN_GRADIENTS)
        r.native.backward(
            r.context(),
            bound,
            r.image(*parts),
            r.image(*d_parts),
            into=r.gradients(d_fields),
            statistics=None,
            view_gradients=share(d_view),
            screen=share(d_screen),
            features=features,
            d_features=r.features(d_values, self._noise(*blended.shape)),
        )
        names = (*FIELDS, "features", "the camera", "the screen positions")
        for name, gradient in zip(names, (*d_fields, d_values, d_view, d_screen), strict=True):
            yield f"gradient of {name}", gradient

    def train(self) -> Results:
        """What a training step does, with Adam inside the backward pass."""
        r = self.rasterizer
        values, bound, optimizer = self._trainable(sparse=True)
        before = _flat(values)
        rgb, statistics = self._noise(*self.size, 3), torch.zeros_like(self.scene.means)
        self._forward(bound, [rgb], keep=True)
        images = r.image(rgb), r.image(self._noise(*rgb.shape))
        r.native.backward(r.context(), bound, *images, optimizer, share(statistics), None)
        yield from (("step", _flat(values) - before), ("statistics", statistics))

    def others(self) -> Results:
        """The kernels, and the parts of kernels, that are the same for every method."""
        r, (height, width) = self.rasterizer, self.size
        small = self._noise(height // 2, width // 2, 3)
        halved = [*self.fields[:-1], self.scene.sh.half()]
        self._forward(r.scene(halved, None), [small], keep=False, shrink=2)
        yield "sub-pixels and float16 colours", small

        image, gradient = self._noise(*self.size, 3).sigmoid(), self._noise(*self.size, 3)
        target = (255 * self._noise(*self.size, 4).sigmoid()).to(torch.uint8)
        yield "loss", photometric_loss(image, target, BACKGROUND, gradient=gradient, l2_weight=1.0)
        yield "gradient of the loss", gradient

        values, bound, optimizer = self._trainable(sparse=False, decay=0.5)
        before, gradients = _flat(values), [self._noise(*field.shape) for field in values]
        optimizer.apply(r.context(), bound, r.gradients(gradients))
        yield "step from stored gradients", _flat(values) - before
        yield "sampling rates", sampling_rates(self.scene.means, camera_table([self.camera]))

    def _noise(self, *shape: int) -> Tensor:
        """The same on every device. In an output, it shows what a kernel fails to write."""
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self.device)

    def _forward(self, bound: Any, parts: list[Tensor], **options: Any) -> None:
        r = self.rasterizer
        for _ in range(_MOST_ATTEMPTS):
            r.native.forward(r.context(), bound, self.view, r.image(*parts), **options)
            if r.native.fitted():
                return
        raise RuntimeError("the frame outgrows every buffer that it is given")

    def _trainable(self, sparse: bool, decay: float = 0.0) -> tuple[list[Tensor], Any, Any]:
        """A copy of the raw parameters, as tensors and bound, and their optimizer."""
        means, quats, scales, opacities, sh = self.fields
        values = [means.clone(), quats.clone(), scales.log(), opacities.logit(), sh.clone()]
        moments = [torch.full_like(v, _ONE_AS_SECOND_MOMENT, dtype=torch.int32) for v in values]
        optimizer = self.rasterizer.module.Optimizer([share(m.view(torch.uint32)) for m in moments])
        extras = dict.fromkeys(("opacity_decay", "scale_decay", "ratio_decay", "noise"), decay)
        extras |= {"max_ratio": 2.0, "size_power": 0.5, "log_size": -2.0}
        optimizer.set(
            [1.0] * 6, (0.9, 0.999), second_correction=1.0, seed=1, sparse=sparse, **extras
        )
        return values, self.rasterizer.scene(values, self.scene.sampling_rates, raw=True), optimizer


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
