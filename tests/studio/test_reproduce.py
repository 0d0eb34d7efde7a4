"""benchmarks/reproduce.py, the command behind docs/results.md."""

import importlib
import json
from pathlib import Path

import pytest
import torch
import tyro
from runs import evaluate

from aa_gaussians import read_capture
from aa_gaussians.captures.image_cache import ImageCache
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.protocol import Protocol
from aa_gaussians.studio.config import GaussianTrainerConfig


@pytest.fixture
def reproduce(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return importlib.import_module("reproduce")


def test_every_variant_is_a_valid_run_unlike_the_others(reproduce):
    seen = {}
    for experiment in (each for each in reproduce.ALL if each.protocol == "mt"):
        command, *flags = experiment.arguments()
        config = tyro.cli(
            tyro.conf.SuppressFixed[tyro.conf.FlagConversionOff[GaussianTrainerConfig]],
            default=GaussianTrainerConfig.for_method(command),
            args=flags,
        )
        model, as_published = config.pipeline.model, config.pipeline.as_published
        model.validate()
        method = model.method(Protocol.of(as_published))
        recipe = model.settled(method, Protocol.of(as_published))
        run = (method, repr(recipe), model.train_subpixels)
        assert seen.setdefault(run, experiment) == experiment
        uses_mcmc = as_published and experiment.variant.startswith(("aaa", "3dgs-mcmc"))
        assert (recipe.strategy == "mcmc") == uses_mcmc
    assert len(seen) == 18


def test_it_trains_scores_and_writes_and_then_skips(reproduce, plain, tmp_path):
    page, mark = tmp_path / "page.md", "<!-- plain-30-st -->\n"
    page.write_text(f"before\n{mark}stale\n{mark}after\n")
    options = {"only": ("st/mip",), "out": tmp_path / "out", "steps": 30, "page": page}
    reproduce.main((plain,), **options)
    folder = tmp_path / "out/plain-30/st/mip"
    result = json.loads((folder / "result.json").read_text())
    assert result["psnr"] == evaluate(folder / "run/mip-splatting/0")["psnr"]
    assert result["plain_d1"] == pytest.approx(result["limit_d1"])
    assert result["plain_d8"] != result["psnr_d8"]
    row = f"| mip | {result['psnr']:.2f} |"
    assert row in (tmp_path / "out/results.md").read_text()
    assert row in page.read_text() and "stale" not in page.read_text()
    assert {file.name for file in (tmp_path / "out").glob("*.png")} == {
        "plain-30-st-zoom.png",
        "plain-30-st-crops.png",
    }

    reproduce.main((plain,), **options)
    assert json.loads((folder / "result.json").read_text()) == result  # its frame times too


def test_a_pattern_that_matches_nothing_is_refused(reproduce, plain, tmp_path):
    with pytest.raises(SystemExit, match="No experiment matches 'st/mipp'"):
        reproduce.main((plain,), only=("st/mipp",), out=tmp_path)


def test_a_reduced_size_reaches_ns_train_and_keeps_the_seed_points(reproduce):
    size = reproduce.Size(30, downscale=4, max_gaussians=500)
    config = tyro.cli(
        tyro.conf.SuppressFixed[tyro.conf.FlagConversionOff[GaussianTrainerConfig]],
        default=GaussianTrainerConfig.for_method("mip-splatting"),
        args=size.arguments(),
    )
    parser = config.pipeline.datamanager.dataparser
    assert (config.max_num_iterations, config.pipeline.model.max_gaussians) == (30, 500)
    assert parser.downscale_factor == 4 and parser.load_3D_points and str(size) == "30-d4-max500"


def test_splatfacto_trains_on_a_cpu_and_is_scored_on_the_image_that_it_draws(reproduce, tmp_path):
    baseline = importlib.import_module("splatfacto")
    capture = read_capture(Path(__file__).with_name("stored") / "0.1.0/colmap")
    targets = ImageCache(capture.eval_views, [1], torch.device("cpu"))
    losses, own = [], []
    with baseline.splatfacto_on_a_cpu():
        for steps in (0, 60):
            model = baseline.train(capture, 1, steps).eval()
            camera, batch = baseline.as_splatfacto_takes(targets.get(0, 1))
            losses.append(model.get_loss_dict(model(camera), batch)["main_loss"].item())
        for index in range(len(capture.eval_views)):
            camera, batch = baseline.as_splatfacto_takes(targets.get(index, 1))
            own.append(psnr(model(camera)["rgb"], batch["image"] / 255))
    assert losses[1] < losses[0]
    scores = baseline.score(baseline.scene_of(model), capture, 1, tmp_path)
    assert scores["psnr"] == pytest.approx(sum(own) / len(own), abs=1e-3)
