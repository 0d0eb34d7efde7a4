"""Trains nerfstudio's own splatfacto on a CPU, through `aa_gaussians.gsplat`, as a baseline.

python benchmarks/splatfacto.py --max-num-iterations 3000 \\
    colmap --data CAPTURE --colmap-path sparse/0 --downscale-factor 1

It takes the arguments of `ns-train splatfacto`, and ends with one line of JSON: the scores on the
test photos, the Gaussians, and the seconds that training took. The model, its loss, optimizers and
densification are nerfstudio's and gsplat's. So the scores compare the two recipes, and the times
say nothing of gsplat's kernels, which do not run.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import tyro
from nerfstudio.configs.method_configs import method_configs
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.models import splatfacto
from nerfstudio.scripts.train import _set_random_seed

from aa_gaussians.gsplat import rasterization


@contextmanager
def splatfacto_on_a_cpu() -> Iterator[None]:
    lpips = "torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity"
    with (
        mock.patch.object(splatfacto, "rasterization", rasterization),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),  # which it calls twice
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch(lpips, lambda **_: lambda *_: math.nan),  # it would download weights
        torch.compiler.set_stance("force_eager"),  # compiling one 4 x 4 inverse takes half a minute
    ):
        yield


def train(config: TrainerConfig) -> dict[str, float]:
    config.machine.device_type, config.vis = "cpu", "tensorboard"
    config.steps_per_eval_image = config.steps_per_eval_all_images = 0
    config.pipeline.datamanager.data = config.data or config.pipeline.datamanager.data
    config.set_timestamp()
    config.save_config()
    _set_random_seed(config.machine.seed)
    with splatfacto_on_a_cpu():
        trainer = config.setup(local_rank=0, world_size=1)
        trainer.setup()
        wall, cpu = time.perf_counter(), time.process_time()
        trainer.train()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        scores = trainer.pipeline.get_average_eval_image_metrics()
    results = {name: scores[name] for name in ("psnr", "ssim", "cc_psnr") if name in scores}
    count = trainer.pipeline.model.num_points
    return results | {"gaussian_count": count, "seconds": wall, "cpu_seconds": cpu}


if __name__ == "__main__":
    default = method_configs["splatfacto"]
    parser = tyro.conf.SuppressFixed[tyro.conf.FlagConversionOff[TrainerConfig]]
    print(json.dumps(train(tyro.cli(parser, default=default))))
