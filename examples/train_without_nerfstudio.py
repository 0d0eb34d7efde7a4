"""Trains a scene with `Fitter` and `Recipe`, in a loop of its own, and saves it as a PLY.

python examples/train_without_nerfstudio.py CAPTURE scene.ply [STEPS]
"""

import random
import sys

import torch

from aa_gaussians import Fitter, Recipe, formats, read_capture, render
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.native.backend import default_device
from aa_gaussians.training.initialise import initial_gaussians


def main(data: str, out: str, steps: int = 3000) -> float:
    """The mean PSNR of the photos that were not trained on. All photos must be opaque."""
    capture, device = read_capture(data), default_device()
    cameras = [view.camera for view in capture.train_views]
    photos = [torch.from_numpy(view.read()[0]).to(device) for view in capture.train_views]

    seeds = initial_gaussians(cameras, *capture.seed_points(), seed=0)
    fitter = Fitter(seeds.to(device), cameras, "mip", Recipe(sh_degree=2), steps)
    chance, unseen = random.Random(0), []
    for _ in range(steps):
        unseen = unseen or chance.sample(range(len(cameras)), len(cameras))
        index = unseen.pop()
        fitter.step(cameras[index], photos[index])

    scene = fitter.scene()
    formats.save(scene, out)
    scores = [
        psnr(render(scene, view.camera).rgb.clamp(0, 1), torch.from_numpy(view.read()[0]) / 255)
        for view in capture.eval_views
    ]
    return sum(scores) / len(scores)


if __name__ == "__main__":
    print(f"{main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])):.2f} dB on held-out photos")
