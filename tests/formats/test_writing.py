import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from plyfile import PlyData
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from aa_gaussians import Gaussians, Method
from aa_gaussians.formats import (
    FORMATS,
    RangeError,
    SplatFileError,
    encode,
    load,
    save,
    save_levels,
    streamed_sog,
    within_range,
)
from aa_gaussians.formats.palette import Vectors, palette
from aa_gaussians.gaussians import finite_rows, rotations

NAMES = [f"a{ending}" if kind.write else ending for ending, kind in FORMATS.items()]


def random_scene(count=50, degree=3, method=None):
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape):
        return torch.rand(count, *shape, generator=generator)

    sh = uniform((degree + 1) ** 2, 3).sub_(0.5)
    return Gaussians(
        uniform(3) - 0.5, uniform(4) - 0.5, 0.01 + uniform(3), uniform(), sh, method=method
    )


@pytest.mark.parametrize("degree", range(4))
def test_ply_keeps_values_rates_and_the_method_with_its_switches(tmp_path, degree):
    scene = random_scene(5000, degree, Method("aaa", sort_per_pixel=False))
    scene.sampling_rates, scene.lowest_rates = 100 + scene.opacities, 10 + scene.opacities
    scene.opacities[:2], scene.scales[2] = torch.tensor([0.0, 1.0]), 0
    save(scene, tmp_path / "a.ply")
    loaded = Gaussians.load(tmp_path / "a.ply")
    assert loaded.method == scene.method
    torch.testing.assert_close(loaded.tensors(), scene.tensors(), rtol=1e-6, atol=1e-6)
    vertices = PlyData.read(tmp_path / "a.ply")["vertex"].data
    np.testing.assert_allclose(vertices["filter_3D"], 0.3**0.5 / scene.sampling_rates, rtol=1e-6)
    assert all(np.isfinite(vertices[name]).all() for name in vertices.dtype.names)


@pytest.mark.parametrize(
    ("method", "rated", "width"),
    [
        (Method("mip"), True, 0.2**0.5 / 50),
        (Method("analytic"), True, 0.2**0.5 / 50),
        (Method("analytic", filter_3d=False), True, 0),
        (Method("analytic"), False, 0),  # their loader needs the column, even once it is baked in
        (Method("aaa", filter_3d=False), True, 0),
    ],
)
def test_filter_3d_is_the_filter_that_the_authors_code_must_apply(tmp_path, method, rated, width):
    scene = replace(random_scene(method=method), sampling_rates=torch.full([50], 50.0))
    scene = scene if rated else scene.baked()
    save(scene, tmp_path / "a.ply")
    column = PlyData.read(tmp_path / "a.ply")["vertex"]["filter_3D"]
    np.testing.assert_allclose(column, width, rtol=1e-6)
    torch.testing.assert_close(load(tmp_path / "a.ply", method).tensors(), scene.tensors())


@pytest.mark.parametrize(
    ("name", "markers"),
    [("mip", {"SplatRenderMode: mip", "antialiased 1"}), ("classic", {"SplatRenderMode: default"})],
)
def test_ply_markers(tmp_path, name, markers):
    save(random_scene(method=Method(name)), tmp_path / "a.ply")
    assert markers <= set(PlyData.read(tmp_path / "a.ply").comments)


@pytest.mark.parametrize("size", [0.01, 1.0, 5000.0])
@pytest.mark.parametrize("degree", [0, 3])
@pytest.mark.parametrize(("version", "start"), [(3, b"\x1f\x8b"), (4, b"NGSP\4")])
def test_spz_is_within_half_a_step_at_any_scene_size(tmp_path, size, degree, version, start):
    scene = random_scene(degree=degree, method=Method("mip", filter_2d=0.3))
    scene.means *= size
    save(scene, tmp_path / "a.spz", spz_version=version)
    assert (tmp_path / "a.spz").read_bytes().startswith(start)
    loaded = Gaussians.load(tmp_path / "a.spz")
    assert loaded.method == scene.method
    assert (loaded.means - scene.means).abs().max() < 1e-5 * size
    assert (loaded.scales / scene.scales).log().abs().max() <= 1 / 31
    assert (loaded.opacities - scene.opacities).abs().max() <= 1 / 500
    assert (loaded.sh - scene.sh).abs().max() <= 0.0131
    assert torch.cosine_similarity(loaded.quats, scene.quats).abs().min() > 0.99999


def covariances(scene):
    axes = rotations(scene.quats) * scene.scales[:, None]
    return axes @ axes.mT


def assert_same_within_rounding(loaded, scene):
    """In any order, and whichever axis of an ellipsoid is called its first."""
    distances, rows = KDTree(loaded.means).query(scene.means)
    assert len(loaded) == len(set(rows)) == len(scene)
    # The coarsest is a compressed PLY: half a step of 11, 10 and 11 bits across the whole scene.
    assert (
        distances.max() <= np.linalg.norm([1 / 2047, 1 / 1023, 1 / 2047]) * scene.means.abs().max()
    )
    loaded = loaded[torch.from_numpy(rows)]
    errors = (covariances(loaded) - covariances(scene)).abs().amax(dim=(1, 2))
    assert (errors <= 0.1 * scene.scales.amax(dim=1) ** 2).all()
    assert (loaded.opacities - scene.opacities).abs().max() <= 1 / 500
    assert (loaded.sh - scene.sh).abs().max() <= 1 / 63 * max(1, scene.sh.abs().max())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("count", "degree"), [(1, 3), (257, 0), (600, 1), (70, 2), (512, 3)])
def test_every_format_keeps_every_value_within_its_rounding(tmp_path, name, count, degree):
    scene = random_scene(count, degree)
    scene.quats[0], scene.scales[-1, 0], scene.opacities[0] = 0, 0, 0
    scene.scales[-1, 1:] += 0.1
    save(scene, tmp_path / name)
    assert_same_within_rounding(load(tmp_path / name), scene)


@pytest.mark.parametrize("name", NAMES)
def test_what_a_file_records_is_kept_through_load_select_and_save(tmp_path, name):
    recorded = {
        "method": Method("mip", filter_2d=0.3),
        "up": (0.0, -0.6, 0.8),
        "background": (0.0, 0.25, 1.0),
        "origin": (4_500_000.125, -1e-3, 7e20),
    }
    for fields in (recorded, dict.fromkeys(recorded)):
        save(replace(random_scene(), **fields), tmp_path / name)
        save(load(tmp_path / name)[:20].map(torch.clone), tmp_path / name)
        assert {key: getattr(load(tmp_path / name), key) for key in recorded} == fields


def test_brush_is_told_the_turn_that_stands_the_scene_up(tmp_path):
    up = np.array([0.48, -0.6, 0.64])
    save(replace(random_scene(), up=tuple(up)), tmp_path / "a.ply")
    comments = PlyData.read(tmp_path / "a.ply").comments
    line = [line for line in comments if line.lower().startswith("vertical axis: ")][-1]
    # Brush gives a scene the shortest turn from -y to the vector, and shows -y as up.
    turn = Rotation.align_vectors([np.array(line.split()[2:], float)], [[0, -1, 0]])[0]
    np.testing.assert_allclose(turn.apply(up), [0, -1, 0], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith(".json")])
def test_encode_gives_the_bytes_that_save_writes(tmp_path, name):
    scene = random_scene(1500)
    save(scene, tmp_path / name)
    assert encode(scene, name) == (tmp_path / name).read_bytes()


EXTREMES = {
    "millimetres": ("scales", lambda scales: 2000 * scales, "larger than 391"),
    "kilometres": ("scales", lambda scales: 1e-5 * scales, "thinner than"),
    "bright": ("sh", lambda sh: torch.cat([20 * sh[:, :1], sh[:, 1:]], 1), "colour outside"),
    "glossy": ("sh", lambda sh: torch.cat([sh[:, :1], 20 * sh[:, 1:]], 1), "SH term beyond"),
    "over opaque": ("opacities", lambda opacities: 2 * opacities, "opacity outside"),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", EXTREMES)
def test_no_writer_clamps_a_value_and_carries_on(tmp_path, name, case):
    field, change, cause = EXTREMES[case]
    scene = random_scene()
    scene = replace(scene, **{field: change(getattr(scene, field))})
    scene.means *= scene.scales.max()
    nearest, notes = within_range(scene, name)
    refused = name == "a.spz" or case == "over opaque"
    assert bool(notes) == (refused or (name, case) == ("a.compressed.ply", "glossy"))
    if notes:
        with pytest.raises(RangeError, match=f"{name}: .*cannot hold .*{cause}.*within_range"):
            save(scene, tmp_path / name)
        assert not list(tmp_path.iterdir())
    else:
        assert nearest is scene
    save(nearest, tmp_path / name)
    loaded = load(tmp_path / name)
    if (name, case) == ("a.spz", "kilometres"):  # its positions have a least step too
        nearest.means = loaded.means
    assert_same_within_rounding(loaded, nearest)


@pytest.mark.parametrize("name", ["a.spz", "a.sog"])
def test_positions_too_coarse_for_the_gaussians_are_refused(name):
    scene = random_scene()
    scene.means += 1e4
    scene.means[0] = -1e6
    with pytest.raises(RangeError, match=r"would round positions.*Crop"):
        encode(replace(scene, scales=scene.scales / 100), name)


@pytest.mark.parametrize("name", NAMES[:1] + NAMES[2:])
def test_only_a_ply_takes_sampling_rates(tmp_path, name):
    with pytest.raises(SplatFileError, match="no room for sampling rates"):
        save(replace(random_scene(), sampling_rates=torch.ones(50)), tmp_path / name)


def with_sky(scene):
    """One Gaussian in a hundred is moved far out, all around the scene."""
    scene.means[::100] *= 300 / scene.means[::100].norm(dim=1, keepdim=True)
    return scene


def test_the_sky_does_not_blur_the_near_positions_of_a_compressed_ply(tmp_path):
    scene = with_sky(random_scene(10_000, 0))
    save(scene, tmp_path / "a.compressed.ply")
    errors = KDTree(load(tmp_path / "a.compressed.ply").means).query(scene.means)[0]
    blurred = (errors > 2e-3) & (scene.means.norm(dim=1) < 1).numpy()
    assert blurred.sum() < 256 and scene.opacities[blurred].max() < 0.03  # they fill its chunk


def test_the_sky_does_not_stretch_the_boxes_of_a_streamed_sog(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed_sog, "_LEAF", 500)
    save(with_sky(random_scene(2000, 0)), tmp_path / "lod-meta.json")
    near, far = json.loads((tmp_path / "lod-meta.json").read_text())["tree"]["children"]
    assert np.abs(list(near["bound"].values())).max() < 2 and far["lods"]["0"]["count"] == 20


@pytest.mark.parametrize("name", ["a.ply", "a.compressed.ply", "a.spz"])
def test_an_empty_scene_is_written_where_the_format_allows_it(tmp_path, name):
    save(random_scene(0), tmp_path / name)
    assert len(load(tmp_path / name)) == 0


def test_zero_sh_does_not_tint_a_compressed_ply(tmp_path):
    scene = random_scene(1000)
    scene.sh[:, 1:] = 0
    save(scene, tmp_path / "a.compressed.ply")
    assert load(tmp_path / "a.compressed.ply").sh[:, 1:].mean(dim=0).abs().max() < 0.003


def test_the_palette_finds_clusters_and_favours_weight():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 9))[rng.integers(40, size=4000)].astype("f4")
    entries, labels, _ = palette(Vectors(points, np.arange(4000), np.ones(4000, "f4")), 256)
    np.testing.assert_allclose(entries[labels], points, atol=1e-4)

    points, heavy = rng.normal(size=(4000, 9)).astype("f4"), np.arange(4000) < 100
    weights = np.where(heavy, 1000, 1).astype("f4")
    entries, labels, error = palette(Vectors(points, np.arange(4000), weights), 256)
    errors = np.square(entries[labels] - points).sum(axis=1)
    assert len(entries) <= 256 and errors[heavy].mean() < 0.1 * errors[~heavy].mean()
    assert error == pytest.approx(np.average(errors, weights=weights), rel=1e-3)


def test_sog_grows_its_palette_as_the_colours_need(tmp_path):
    sizes = []
    for strength in (0.01, 1):
        scene = random_scene(3000)
        scene.sh[:, 1:] *= strength
        save(scene, tmp_path / "meta.json")
        sizes.append(json.loads((tmp_path / "meta.json").read_text())["shN"]["count"])
    assert sizes[0] <= 1024 and sizes[1] == 3000


def test_a_streamed_sog_has_the_tree_that_its_specification_asks_for(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed_sog, "_LEAF", 150)
    monkeypatch.setattr(streamed_sog, "_CHUNK", 300)
    scene = random_scene(1000, 1)
    scene.scales /= 50
    levels = [scene[:800], scene[800:], scene[:2]]
    save_levels(levels, tmp_path / "lod-meta.json")
    for level, written in enumerate(levels):
        assert_same_within_rounding(load(tmp_path, level=level), written)
    index = json.loads((tmp_path / "lod-meta.json").read_text())
    assert (index["counts"], index["count"], index["lodLevels"]) == ([800, 200, 2], 1002, 3)
    chunks = [load(tmp_path / name) for name in index["filenames"]]
    assert len(chunks) > 3 and max(map(len, chunks)) <= 300
    covered, volumes = [0] * len(chunks), []

    def check(node):
        low, high = (torch.tensor(node["bound"][end]) for end in ("min", "max"))
        assert ("lods" in node) != (len(node.get("children", [])) == 2)
        for child_low, child_high in map(check, node.get("children", [])):
            assert (low <= child_low).all() and (child_high <= high).all()
        for run in node.get("lods", {}).values():
            assert run["offset"] == covered[run["file"]]
            covered[run["file"]] += run["count"]
            means = chunks[run["file"]].means[run["offset"] : covered[run["file"]]]
            assert (low <= means).all() and (means <= high).all()
        volumes.extend([float((high - low).prod())] * ("lods" in node))
        return low, high

    check(index["tree"])
    assert covered == list(map(len, chunks))
    assert len(volumes) == 8 and sum(volumes) < 1.5  # the leaves hardly overlap


@pytest.mark.parametrize("name", ["meta.json", "lod-meta.json"])
def test_a_failed_save_of_several_files_leaves_all_the_earlier_ones(tmp_path, monkeypatch, name):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    save(random_scene(), tmp_path / name)
    earlier, room = contents(), iter(range(5))

    def filling_disk(_):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", filling_disk)
    with pytest.raises(OSError, match="No space"):
        save(random_scene(60), tmp_path / name)
    assert contents() == earlier


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    path, scene = tmp_path / "a.spz", random_scene()
    path.write_bytes(b"earlier")
    with pytest.raises(SplatFileError, match=r"a\.spz: non-finite"):
        save(replace(scene, means=scene.means / 0), path)
    with pytest.raises(SplatFileError, match="cannot hold"):
        save(replace(scene, means=scene.means * 1e9), path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(scene, path)
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_finite_rows_sees_every_column_and_no_false_overflow():
    values = torch.full((4, 2, 3), 3e38)
    values[1, 1, 2], values[2, 0, 0] = torch.nan, -torch.inf
    assert finite_rows([values, torch.tensor([0, 0, 0, torch.inf])]).tolist() == [1, 0, 0, 0]
