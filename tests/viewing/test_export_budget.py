"""Budgets, levels, crops and floaters, on a short run of the demo scene."""

import json
from dataclasses import replace

import pytest
import torch
from scenes import psnr, speckled
from torch.nn.functional import normalize

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit
from aa_gaussians.export.box import Box
from aa_gaussians.export.floaters import floaters
from aa_gaussians.export.merge import thinned
from aa_gaussians.export.options import Options
from aa_gaussians.export.original import Original
from aa_gaussians.export.pipeline import export, export_run, export_scene
from aa_gaussians.export.source import Source
from aa_gaussians.export.views import views_of
from aa_gaussians.export.worth import Worth, measure_worth
from aa_gaussians.formats import FORMATS, load, save
from aa_gaussians.gaussians import SH_C0
from aa_gaussians.rendering.render import average_down
from aa_gaussians.runs.checkpoint import load_run

UNSEEN = orbit(5, 160)


@pytest.fixture(scope="module")
def run(trained):
    return load_run(trained("mip"))


def score(scene, model, zoom=1, background=(1.0, 1.0, 1.0)):
    """Against the model's pixel averages, from views that no export is given."""
    images, truths = [], []
    for camera in UNSEEN:
        images.append(render(scene, camera.scaled(1 / zoom), background=background).rgb)
        truths.append(average_down(render(model, camera, background=background).rgb, zoom))
    return psnr(torch.stack(images), torch.stack(truths))


def joined(first, second):
    both = {
        name: torch.cat([part, getattr(second, name)]) for name, part in first.tensors().items()
    }
    return replace(first, **both)


def balls(means, size, grey=0.8):
    count = len(means)
    sh = torch.zeros(count, 16, 3)
    sh[:, 0] = (grey - 0.5) / SH_C0
    quats, sizes = torch.eye(4)[[0] * count], torch.full((count, 3), size)
    return Gaussians(means, quats, sizes, torch.full((count,), 0.9), sh)


def dome(count):
    """A sky over the demo scene, whose cameras look down and see none of it."""
    index = torch.arange(count) + 0.5
    z, angle = 0.5 + 0.5 * index / count, 2.39996 * index
    ring = (1 - z * z).sqrt()
    return balls(40 * torch.stack([ring * angle.cos(), ring * angle.sin(), z], 1), 70 / count**0.5)


@pytest.mark.parametrize("source", ["run", "file"])
def test_a_quarter_of_the_gaussians_looks_like_the_whole(run, tmp_path, source):
    count = len(run.scene) // 4
    given = Source(run.scene, run.cameras) if source == "run" else Source(run.scene.baked())
    written = export(given, tmp_path / "a.ply", Options(max_gaussians=count, steps=150))
    small = load(tmp_path / "a.ply")
    assert len(small) == written.count == count
    largest = run.scene[(run.scene.opacities * run.scene.scales.prod(dim=1)).topk(count).indices]
    for background in ((1.0, 1.0, 1.0), (0.0, 0.0, 0.0)):
        found = score(small, run.scene, background=background)
        assert found > max(33, score(largest, run.scene, background=background) + 5)


@pytest.mark.parametrize("ending", FORMATS)
def test_megabytes_are_nearly_used_and_never_exceeded(tmp_path, ending):
    output = tmp_path / ("a" + ending if ending.startswith(".") else ending)
    source = Source(speckled(Method("mip"), 2000), orbit(6, 48))
    export(source, output, Options(max_megabytes=0.04, steps=10))
    assert 36_000 <= sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()) <= 40_000
    assert 0 < len(load(output)) < 2000


@pytest.mark.parametrize(("count", "megabytes"), [(100, 0.1), (1000, 0.02), (5000, 5.0)])
def test_the_tighter_budget_decides_and_a_loose_one_changes_nothing(tmp_path, count, megabytes):
    source, path = Source(speckled(Method("classic"), 2000), orbit(6, 48)), tmp_path / "a.ply"
    export(source, path, Options(max_gaussians=count, max_megabytes=megabytes, steps=4))
    found, used = load(path), path.stat().st_size / 1e6 / megabytes
    assert len(found) <= count and used <= 1
    assert len(found) == count or used >= 0.9 or found.means.equal(source.scene.means)


def test_each_level_beats_the_full_file_at_its_own_zoom(run, tmp_path):
    options = Options(levels=2, steps=300, coordinates="model")
    paths = export_run(run, tmp_path / "a.ply", options).paths
    names = ["a.ply", "a.lod1.ply", "a.lod2.ply", "a.lod/lod-meta.json"]
    assert paths == [tmp_path / name for name in names]
    scenes = [load(path) for path in paths[:3]]
    counts = [len(scenes[0]) // 4**level for level in range(3)]
    assert [len(scene) for scene in scenes] == json.loads(paths[3].read_text())["counts"] == counts
    for level in (1, 2):
        full = score(scenes[0], run.scene, 2**level)
        assert score(scenes[level], run.scene, 2**level) >= full
        assert score(load(paths[3], level=level), scenes[level]) > 38


@pytest.mark.parametrize(("method", "name"), [("aaa", "a.sog"), ("analytic", "lod-meta.json")])
def test_levels_of_other_methods_and_formats(tmp_path, method, name):
    source = Source(speckled(Method(method), 800), orbit(6, 48))
    paths = export(source, tmp_path / name, Options(levels=1, steps=4)).paths
    assert len(paths) == (3 if name == "a.sog" else 1)
    assert [len(load(paths[-1], level=level)) for level in (0, 1)] == [800, 200]


@pytest.mark.parametrize("ending", FORMATS)
def test_a_file_converts_to_every_format_and_back(tmp_path, ending):
    scene = replace(
        speckled(Method("mip"), 800).baked(), up=(0.0, 0.0, 1.0), background=(1.0, 1.0, 1.0)
    )
    save(scene, tmp_path / "in.ply")
    between = tmp_path / ("a" + ending if ending.startswith(".") else ending)
    main(["export", str(tmp_path / "in.ply"), str(between)])
    main(["export", str(between), str(tmp_path / "out.ply")])
    back = load(tmp_path / "out.ply")
    assert len(back) == len(scene) and back.method == scene.method
    assert back.up == pytest.approx(scene.up, abs=1e-6) and score(back, scene) > 38


def test_a_lower_degree_is_refitted(run, tmp_path):
    export_run(run, tmp_path / "a.ply", Options(sh_degree=0, steps=60, coordinates="model"))
    flat, cut = load(tmp_path / "a.ply"), replace(run.scene, sh=run.scene.sh[:, :1].contiguous())
    assert flat.sh_degree == 0 and score(flat, run.scene) > score(cut, run.scene) + 0.5


def test_a_crop_keeps_what_is_in_its_turned_box(tmp_path):
    scene = speckled(Method("classic"))
    save(scene, tmp_path / "in.ply")
    box = Box.from_degrees((0.1, 0, 0.2), (9, 0.6, 0.8), (0, 0, 45))
    main(["export", str(tmp_path / "in.ply"), str(tmp_path / "a.ply"), *box.flags()])
    x, y, z = scene.means.T
    inside = ((y - x + 0.1).abs() < 0.3 * 2**0.5) & ((z - 0.2).abs() < 0.4)
    assert 100 < inside.sum() < 2000 and load(tmp_path / "a.ply").means.equal(scene.means[inside])


def test_specks_and_veils_are_floaters_and_a_sky_is_not():
    cameras, surfaces = orbit(6, 48), speckled(count=20_000).baked()
    noise = 0.01 * torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    specks = balls(torch.cat([noise + torch.tensor([0, 0, 2.5]), torch.full((1, 3), 900.0)]), 0.01)
    veil = balls(0.96 * cameras[2].position[None], 1.0)
    scene = joined(joined(joined(surfaces, dome(30)), specks), veil)
    assert floaters(scene, cameras).nonzero()[:, 0].tolist() == list(range(20_030, 20_037))


def test_a_budget_keeps_the_sky_that_no_camera_saw(tmp_path):
    scene = joined(speckled(Method("classic")).baked(), dome(200))
    source = Source(scene, orbit(6, 96))
    export(source, tmp_path / "a.ply", Options(max_gaussians=800, steps=40))
    upward = Camera.look_at((0, 0, 2), (0, 0, 3), (0, 1, 0), 32, 48, 48)
    assert render(load(tmp_path / "a.ply"), upward).alpha.min() > 0.8


def test_a_hollow_file_is_seen_from_both_sides_as_it_may_be_an_object_or_a_room():
    shell = normalize(torch.randn(3000, 3, generator=torch.Generator().manual_seed(0)), dim=1)
    outside = sum(bool(view.position.norm() > 1) for view in views_of(balls(shell, 0.07), 40))
    assert 13 <= outside <= 27


def test_a_budget_does_not_depend_on_the_files_units(tmp_path):
    scene, options = speckled(Method("classic"), 500).baked(), Options(max_gaussians=300, steps=20)
    scene = replace(scene, scales=4 * scene.scales)
    scaled = [replace(scene, means=u * scene.means, scales=u * scene.scales) for u in (1e-3, 1e4)]
    small, large = (export_scene(each, tmp_path / "a.ply", options).psnr for each in scaled)
    assert small == pytest.approx(large, abs=0.7)


@pytest.mark.parametrize("level", [0, 1])
def test_a_fit_keeps_colours_over_white_which_a_darker_exposure_shows(level):
    bright = replace(balls(torch.zeros(4, 3), 0.5, grey=1.4), method=Method("mip"))
    _, image, _ = next(Original(bright, orbit(2, 32)).lessons(level, seed=0))
    assert float(image.max()) == pytest.approx(1.4, abs=0.02)


def test_worth_is_the_error_of_removing_each_gaussian():
    scene, cameras = speckled(Method("classic"), 40).baked(), orbit(2, 48)
    scene = replace(scene, scales=4 * scene.scales, sh=scene.sh[:, :1].contiguous())
    worth = measure_worth(scene, 100 * cameras, torch.full((200, 3), 0.5)).removal / 100
    for row in worth.topk(5).indices:
        rest, error = scene[torch.arange(40) != row], 0.0
        for camera in cameras:
            whole, less = (render(each, camera, background=(0.5,) * 3) for each in (scene, rest))
            error += (whole.rgb - less.rgb).square().sum()
        assert float(worth[row]) == pytest.approx(float(error), rel=0.35)


def test_like_neighbours_are_merged_and_unlike_ones_are_not():
    means = torch.tensor([[0.0, 0, 0], [0.02, 0, 0], [5, 0, 0], [5.1, 0, 0]])
    scene = replace(balls(means, 0.05), opacities=torch.full((4,), 0.3))
    scene.sh[3, 0] = -3 * normalize(torch.ones(3), dim=0)
    kept = thinned(scene, Worth(torch.tensor([2.0, 1, 2, 1]), torch.ones(4)), 2)
    torch.testing.assert_close(kept.means, torch.tensor([[0.01, 0, 0], [5, 0, 0]]))
    assert kept.opacities.tolist() == pytest.approx([0.6, 0.3], abs=0.02)
