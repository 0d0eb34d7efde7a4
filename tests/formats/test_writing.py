import os
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from plyfile import PlyData

from aa_gaussians import Gaussians, Method
from aa_gaussians.formats import SplatFileError, save
from aa_gaussians.formats.common import recorded_up, up_comments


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
    np.testing.assert_allclose(vertices["filter_3D"], 0.2**0.5 / scene.sampling_rates, rtol=1e-6)
    assert all(np.isfinite(vertices[name]).all() for name in vertices.dtype.names)


@pytest.mark.parametrize(
    ("name", "markers"),
    [("mip", {"SplatRenderMode: mip", "antialiased 1"}), ("classic", {"SplatRenderMode: default"})],
)
def test_ply_markers(tmp_path, name, markers):
    save(random_scene(method=Method(name)), tmp_path / "a.ply")
    assert markers <= set(PlyData.read(tmp_path / "a.ply").comments)


@pytest.mark.parametrize("size", [0.01, 1.0, 5000.0])
@pytest.mark.parametrize("degree", [0, 3])
def test_spz_is_within_half_a_step_at_any_scene_size(tmp_path, size, degree):
    scene = random_scene(degree=degree, method=Method("mip", filter_2d=0.3))
    scene.means *= size
    save(scene, tmp_path / "a.spz")
    loaded = Gaussians.load(tmp_path / "a.spz")
    assert loaded.method == scene.method
    assert (loaded.means - scene.means).abs().max() < 1e-5 * size
    assert (loaded.scales / scene.scales).log().abs().max() <= 1 / 31
    assert (loaded.opacities - scene.opacities).abs().max() <= 1 / 500
    assert (loaded.sh - scene.sh).abs().max() <= 0.0131
    assert torch.cosine_similarity(loaded.quats, scene.quats).abs().min() > 0.99999


@pytest.mark.parametrize("name", ["a.ply", "a.spz"])
def test_the_up_direction_travels(tmp_path, name):
    save(random_scene(), tmp_path / name, up_comments([0.0, -0.6, 0.8]))
    np.testing.assert_allclose(recorded_up(tmp_path / name), [0, -0.6, 0.8])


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


def clocks():
    """Wall time is too long on a busy machine, and processor time with many threads."""
    return np.array([time.perf_counter(), time.process_time()])


@pytest.mark.parametrize("name", ["a.ply", "a.spz"])
def test_a_million_gaussians_save_and_load_in_three_seconds_each(tmp_path, name):
    scene = random_scene(1_000_000)
    start = clocks()
    save(scene, tmp_path / name)
    saved = clocks()
    loaded = Gaussians.load(tmp_path / name)
    assert min(clocks() - saved) < 3 and min(saved - start) < 3
    assert loaded.sh.shape == scene.sh.shape
    (tmp_path / name).unlink()
