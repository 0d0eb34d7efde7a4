"""benchmarks/reproduce.py, the command behind docs/results.md."""

import importlib
import json
from pathlib import Path

import pytest
import tyro
from runs import evaluate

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
