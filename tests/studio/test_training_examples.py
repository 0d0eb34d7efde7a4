"""The examples that train on a capture."""

import re
import runpy
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import captures
import numpy as np
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.plugins.registry import discover_methods
from PIL import Image
from runs import GOOD, evaluate, in_run, train, true_psnr

from aa_gaussians import Gaussians, read_capture, render
from aa_gaussians.demo.scene import _cast, orbit
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.runs.checkpoint import load_run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_a_loop_of_ones_own_trains_and_saves_a_scene(plain, tmp_path):
    main = runpy.run_path(EXAMPLES / "train_without_nerfstudio.py")["main"]
    assert main(plain, tmp_path / "scene.ply", 400) > 22
    scene, view = Gaussians.load(tmp_path / "scene.ply"), read_capture(plain).eval_views[0]
    assert (scene.method.name, scene.sh_degree) == ("mip", 2)
    assert psnr(render(scene, view.camera).rgb, torch.from_numpy(view.read()[0]) / 255) > 21


def traced_depth(camera):
    """Along the camera's axis, and 0 where there is no surface."""
    rgba, hits = _cast(camera, camera.rays().reshape(-1, 3))
    depth = torch.zeros(camera.height * camera.width)
    depth[rgba[3] > 0] = hits @ camera.viewmat[2, :3] + camera.viewmat[2, 3]
    return depth.view(camera.height, camera.width)


def test_a_depth_loss_lowers_the_depth_error_in_new_views(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("NERFSTUDIO_METHOD_CONFIGS", "depth-splatting=depth_loss:method")
    monkeypatch.setitem(all_methods, "depth-splatting", discover_methods()[0]["depth-splatting"])
    taken = [
        replace(shot, extra={"depth_file_path": f"{index}.png"})
        for index, shot in enumerate(captures.shots())
    ]
    data = captures.write_transforms(tmp_path / "data", taken)
    for index, camera in enumerate(orbit(len(taken), captures.SIZE)):
        millimetres = (1000 * traced_depth(camera)).numpy().astype(np.uint16)
        Image.fromarray(millimetres).save(data / f"{index}.png")

    def depth_error(run):
        trained, errors = load_run(run), []
        for camera in orbit(4, captures.SIZE, phase=0.5):
            drawn, truth = (
                render(trained.scene, in_run(camera, trained)).depth,
                traced_depth(camera),
            )
            errors.append((drawn / trained.scale - truth)[truth > 0].abs())
        return torch.cat(errors).median()

    guided = train(data, tmp_path / "guided", "depth-splatting", 400)
    unguided = train(data, tmp_path / "not", "depth-splatting", 400, model__log_depth_weight=0.0)
    assert depth_error(guided) < 0.7 * depth_error(unguided)
    assert true_psnr(guided) > GOOD - 1 and "psnr" in evaluate(guided)


def test_the_code_in_the_page_on_extending_runs(plain, tmp_path, monkeypatch):
    page = (EXAMPLES.parent / "docs/extending.md").read_text()
    loss, strategy, fitter, loop = re.findall(r"```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("without_holes.py").write_text(loss)
    monkeypatch.setitem(all_methods, "mine", import_module("without_holes").method.config)
    camera, covered = orbit(1, captures.SIZE)[0], []
    for weight in (0.0, 1.0):
        run = load_run(train(plain, tmp_path / str(weight), "mine", 40, model__hole_weight=weight))
        covered.append(render(run.scene, in_run(camera, run)).alpha.mean())
    assert covered[1] > covered[0] + 0.05

    capture = read_capture(plain)
    points, colours = capture.seed_points()
    cameras = [view.camera for view in capture.train_views]
    photos = [torch.from_numpy(view.read()[0]) for view in capture.train_views]
    names = {"folder": plain, "steps": 200, "points": points, "colours": colours}
    names |= {"cameras": cameras, "photos": photos}
    exec(strategy + fitter.replace("=steps)", "=steps, strategy=Doubling())") + loop, names)
    assert isinstance(names["fitter"].strategy, names["Doubling"])
    for scene in (Gaussians.load("scene.ply"), names["scene"]):
        assert len(scene) > len(points)
        assert psnr(render(scene, cameras[0]).rgb, photos[0] / 255) > 21
