"""Our files in independent programs from npm, and theirs in ours."""

import subprocess

import pytest
import torch
from scenes import psnr, speckled
from web_renderers import screenshot

from aa_gaussians import Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit
from aa_gaussians.formats import save
from aa_gaussians.runs.checkpoint import load_run

VIEW = orbit(2, 160, phase=0.5)[0]
WHITE = (1.0, 1.0, 1.0)


@pytest.fixture
def exported(trained, tmp_path):
    def exported(method, name, *flags):
        main(["export", str(trained(method)), str(tmp_path / name), *flags])
        return tmp_path / name

    return exported


@pytest.fixture
def score(trained, page, node_modules):
    """The PSNR of a renderer's screenshot of a file, against the trained model's own image."""

    def score(renderer, file, method, options=None):
        own = render(load_run(trained(method)).scene, VIEW, background=WHITE).rgb
        value = psnr(screenshot(page, renderer, file, VIEW, options), own)
        print(f"{method} {file.name} in {renderer}: {value:.1f} dB")
        return value

    return score


# By default PlayCanvas drops splats under two pixels, which classic's dilation makes use of.
@pytest.mark.parametrize(("method", "options"), [("mip", {}), ("classic", {"minPixelSize": 0})])
def test_playcanvas_picks_its_filter_from_our_marker(exported, score, method, options):
    assert score("playcanvas", exported(method, "plain.ply"), method, options) > 35


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        ("mip", "0.3", {}),
        ("analytic", "0.3", {}),
        ("aaa", "0.1", {"blurAmount": 0.1}),
    ],
)
def test_an_adapted_export_beats_the_plain_one_in_spark(exported, score, method, kind, options):
    plain = score("spark", exported(method, "plain.ply"), method, options)
    adapted = score("spark", exported(method, "adapted.ply", "--for", kind), method, options)
    assert adapted > max(35, plain + 1)


def test_adapting_makes_up_for_most_of_an_uncompensated_dilation(exported, score):
    # Such a viewer cannot draw the demo's thinnest wires, whatever the file holds.
    options = {"blurAmount": 0, "preBlurAmount": 0.3}
    plain = score("spark", exported("analytic", "plain.ply"), "analytic", options)
    adapted = exported("analytic", "adapted.ply", "--for", "none")
    assert score("spark", adapted, "analytic", options) > plain + 10


def test_spark_opens_our_spz(exported, score):
    assert score("spark", exported("aaa", "adapted.spz"), "aaa") > 35


@pytest.mark.parametrize(
    ("ours", "theirs", "flags", "least"),
    [
        ("a.ply", "b.ply", [], 80),
        ("a.spz", "b.ply", [], 70),
        ("a.ply", "b.compressed.ply", [], 50),
        ("a.ply", "b.spz", [], 40),
        ("a.ply", "b.spz", ["--spz-version", "3"], 40),
        ("a.ply", "b.sog", [], 40),
        ("a.ply", "meta.json", ["--sog-version", "2"], 40),
    ],
)
def test_splat_transform_converts_our_files(node_modules, tmp_path, ours, theirs, flags, least):
    scene = speckled(Method("mip"), 1024).baked()
    scene.sh[:, 1:] = scene.sh[torch.arange(1024) % 16, 1:]  # few enough for SOG's palette
    save(scene, tmp_path / ours)
    program = node_modules / "@playcanvas/splat-transform/bin/cli.mjs"
    options = ["--gpu", "cpu", "--max-workers", "0", "--quiet", *flags]
    subprocess.run(["node", program, *options, ours, theirs], cwd=tmp_path, check=True)
    written, converted = Gaussians.load(tmp_path / ours), Gaussians.load(tmp_path / theirs)
    assert converted.method == Method("mip") and len(converted) == len(scene)
    value = psnr(render(converted, VIEW).rgb, render(written, VIEW).rgb)
    print(f"{ours} to {theirs} {flags}: {value:.1f} dB")
    assert value > least
