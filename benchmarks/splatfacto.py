"""Trains nerfstudio's splatfacto on a CPU, through `aa_gaussians.gsplat`, as a baseline.

python benchmarks/splatfacto.py CAPTURE OUT --level 2

The model, its loss, optimizers and densification are nerfstudio's and gsplat's, at their defaults.
The photos, their split and the seed points come from our reader, so they are those of our own runs.
The scores compare two recipes. The time says nothing of gsplat's kernels, which do not run.
"""

from __future__ import annotations

import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import tyro
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.configs.method_configs import method_configs
from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.models import splatfacto
from torchvision.utils import save_image

from aa_gaussians import Gaussians, Method, read_capture
from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_cache import ImageCache, Target
from aa_gaussians.evaluation.levels import Scorer, summarise
from aa_gaussians.evaluation.lpips import Lpips, chosen_network
from aa_gaussians.formats import save
from aa_gaussians.gsplat import rasterization


@contextmanager
def splatfacto_on_a_cpu() -> Iterator[None]:
    lpips = "torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity"
    with (
        mock.patch.object(splatfacto, "rasterization", rasterization),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),  # which it calls twice
        mock.patch(lpips, lambda **_: None),  # training does not use it, yet would download it
        torch.compiler.set_stance("force_eager"),  # compiling one 4 x 4 inverse takes half a minute
    ):
        yield


def as_splatfacto_takes(target: Target) -> tuple[Cameras, dict[str, torch.Tensor]]:
    camera = target.camera
    pose = camera.viewmat.inverse()[None, :3] * torch.tensor([1.0, -1.0, -1.0, 1.0])
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    batch = {"image": target.image}
    if target.mask is not None:
        batch["mask"] = target.mask[..., None]
    return Cameras(pose, fx, fy, cx, cy, camera.width, camera.height), batch


def train(capture: Capture, level: int, steps: int) -> splatfacto.SplatfactoModel:
    """What nerfstudio's trainer does in each step, less its logging."""
    config, views = deepcopy(method_configs["splatfacto"]), capture.train_views
    images = ImageCache(views, [level], torch.device("cpu"))
    points, colours = capture.seed_points()
    torch.manual_seed(config.machine.seed)
    model = config.pipeline.model.setup(
        scene_box=None,
        num_train_data=len(views),
        seed_points=None if colours is None else (points, 255 * colours),
    )
    for values in model.gauss_params.values():  # fused Adam ignores the strides that some have
        values.data = values.data.contiguous()
    for group in config.optimizers.values():  # the same update, several times faster on a CPU
        group["optimizer"]._target = partial(torch.optim.Adam, fused=True)
    optimizers = Optimizers(config.optimizers, model.get_param_groups())
    shuffle, unseen = random.Random(config.machine.seed), []
    for step in range(steps):
        unseen = unseen or shuffle.sample(range(len(views)), len(views))
        camera, batch = as_splatfacto_takes(images.get(unseen.pop(), level))
        model.step_cb(optimizers, step)
        optimizers.zero_grad_all()
        sum(model.get_loss_dict(model(camera), batch).values()).backward()
        optimizers.optimizer_step_all()
        optimizers.scheduler_step_all(step)
        model.step_post_backward(step)
    return model


@torch.no_grad()
def scene_of(model: splatfacto.SplatfactoModel) -> Gaussians:
    return Gaussians(
        model.means.detach(),
        model.quats.detach(),
        model.scales.exp(),
        model.opacities.sigmoid()[:, 0],
        torch.cat([model.features_dc[:, None], model.features_rest], dim=1),
        method=Method("classic"),
        background=tuple(model.background_color.tolist()),
    )


def score(scene: Gaussians, capture: Capture, level: int, out: Path) -> dict[str, float]:
    """As ns-eval scores our runs. Each test photo is saved beside its rendering."""
    network = chosen_network()
    scorer = Scorer(scene, scene.background, [level], subpixels=1, lpips=network and Lpips(network))
    results = []
    for index, view in enumerate(capture.eval_views):
        (scored,) = scorer.score(view)
        results.append({level: scored.scores})
        save_image(scored.side_by_side().permute(2, 0, 1), out / f"eval_img_{index:04d}.png")
    return summarise(results, with_std=False) | {"gaussian_count": len(scene)}


def main(data: Path, out: Path, /, level: int = 1, steps: int = 7_000) -> None:
    """Train splatfacto, and leave scene.ply, scores.json and the test renderings in OUT."""
    start, capture = time.process_time(), read_capture(data)
    out.mkdir(parents=True, exist_ok=True)
    with splatfacto_on_a_cpu():
        scene = scene_of(train(capture, level, steps))
    spent = {"cpu_seconds": time.process_time() - start}
    save(scene, out / "scene.ply")
    results = json.dumps(score(scene, capture, level, out) | spent, indent=2)
    (out / "scores.json").write_text(results)
    print(results)


if __name__ == "__main__":
    tyro.cli(main)
