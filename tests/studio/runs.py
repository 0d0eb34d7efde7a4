"""Drives nerfstudio's commands within the test process, and judges what they leave."""

import json
import math
import os
import re
import shlex
import sys
from copy import deepcopy
from functools import cache, reduce
from pathlib import Path
from unittest.mock import patch

import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.scripts import train as ns_train
from nerfstudio.scripts.eval import ComputePSNR

from aa_gaussians import Camera, render
from aa_gaussians.demo.scene import orbit, trace
from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.folder import find_checkpoint

STEPS = 200
GOOD = 22.5
"""dB of `true_psnr`: one under a plain capture's. A pixel of error in the calibration costs 4."""
_SHORTHAND = {"model": "pipeline.model", "data": "pipeline.datamanager"}


def configured(data, output, method="mip-splatting", steps=STEPS, **flags):
    """The config that ns-train would parse. `model__x=1` stands for --pipeline.model.x 1."""
    config = deepcopy(all_methods[method])
    config.data, config.output_dir, config.timestamp = data, output, "run"
    config.machine.device_type, config.vis = "cpu", "tensorboard"
    if steps is not None:
        config.max_num_iterations = steps
    for flag, value in flags.items():
        *owners, name = flag.split("__")
        path = ".".join([_SHORTHAND.get(owners[0], owners[0]), *owners[1:]]) if owners else ""
        owner = reduce(getattr, filter(None, path.split(".")), config)
        assert hasattr(owner, name), flag
        setattr(owner, name, value)
    return config


def train(data, output, *args, **flags):
    """Returns the run's folder."""
    config = configured(data, output, *args, **flags)
    ns_train.main(config)
    return config.get_base_dir()


def resume(run):
    """`ns-train --load-config`, with no other flag."""
    method = re.search(r"^method_name: (.*)", (run / "config.yml").read_text(), re.M)[1]
    config = deepcopy(all_methods[method])
    config.load_config = run / "config.yml"
    ns_train.main(config)


def typed(line):
    """Runs `ns-train` with this command line."""
    with patch.object(sys, "argv", ["ns-train", *shlex.split(line)]):
        ns_train.entrypoint()


def evaluate(run, **options):
    ComputePSNR(run / "config.yml", run / "eval.json", **options).main()
    return json.loads((run / "eval.json").read_text(), parse_constant=_refuse)["results"]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def one_thread():
    return os.environ | {"OMP_NUM_THREADS": "1"}


def last_state(run):
    last = checkpoint.read(find_checkpoint(run))
    return last.step, last.state


def assert_same(state, other):
    if isinstance(state, dict):
        assert state.keys() == other.keys()
        for key in state.keys() - {"--resumed-from"}:
            assert_same(state[key], other[key])
    elif isinstance(state, torch.Tensor):
        assert torch.equal(state, other)
    else:
        assert state == other


@cache
def _unseen_views():
    return [(camera, trace(camera)) for camera in orbit(3, 48, phase=0.5)]


def in_run(camera, trained, scale=1.0, offset=(0, 0, 0)):
    """A camera of the ray tracer's, in the coordinates that a run was trained in."""
    rotation, shift = trained.transform[:, :3], trained.transform[:, 3]
    position = camera.position.double() * scale + torch.tensor(offset, dtype=torch.float64)
    viewmat = torch.eye(4, dtype=torch.float64)
    viewmat[:3, :3] = camera.viewmat[:3, :3].double() @ rotation.T
    viewmat[:3, 3] = -viewmat[:3, :3] @ (trained.scale * (rotation @ position + shift))
    return Camera(viewmat.float(), camera.K, camera.width, camera.height)


def true_psnr(run, scale=1.0, offset=(0, 0, 0), grey=False):
    """Against the ray tracer from new places, given in the dataset's own coordinates.

    So it is high only if the poses, lenses, images and the saved transform are all right.
    """
    trained = checkpoint.load_run(run)
    scores = []
    for camera, rgba in _unseen_views():
        moved = in_run(camera, trained, scale, offset)
        image = render(trained.scene, moved, background=trained.background, subpixels="auto").rgb
        colour, alpha = rgba[..., :3], rgba[..., 3:]
        if grey:
            colour = colour @ torch.tensor([[0.299], [0.587], [0.114]])
        truth = colour * alpha + torch.tensor(trained.background) * (1 - alpha)
        scores.append(-10 * math.log10((image.clamp(0, 1) - truth).square().mean()))
    return sum(scores) / len(scores)
