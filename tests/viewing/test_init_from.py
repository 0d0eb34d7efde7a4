from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from scenes import psnr
from scipy.spatial.transform import Rotation

from aa_gaussians import Gaussians, Method, read_capture, render
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.formats import save
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.training.init_from import start_from

STORED = Path(__file__).parents[1] / "studio/stored/0.1.0"
DATASETS = {
    "mip-splatting": "transforms",
    "analytic-splatting": "colmap",
    "aaa-gaussians": "blender",
}
MIP = STORED / "exports/mip-splatting.ply"


@cache
def capture_of(name="mip-splatting"):
    return read_capture(STORED / DATASETS[name])


def started(path, capture, method="mip", sh_degree=3):
    cameras = [view.camera for view in capture.train_views]
    return start_from(path, capture, cameras, Method.of(method), sh_degree)


def likeness(start, file, capture):
    """The worst PSNR of the start against the file's own images."""
    shown = Similarity.to_model(capture.transform, capture.scale)(Gaussians.load(file))
    cameras = [view.camera for view in capture.train_views[::5]]
    return min(psnr(render(start, camera).rgb, render(shown, camera).rgb) for camera in cameras)


@pytest.mark.parametrize("ending", [".ply", ".lossless.ply"])
@pytest.mark.parametrize("name", DATASETS)
def test_a_start_from_our_export_is_not_filtered_twice(name, ending):
    file, capture = STORED / "exports" / (name + ending), capture_of(name)
    assert likeness(started(file, capture, Gaussians.load(file).method), file, capture) > 50


@pytest.mark.parametrize("method", ["mip", "aaa"])
def test_flat_gaussians_of_another_trainer_survive_the_filter(tmp_path, method):
    scene = Gaussians.load(MIP)
    scene.scales[torch.arange(len(scene)), scene.scales.argmin(dim=1)] = 1e-7
    save(scene, tmp_path / "flat.ply")
    start = started(tmp_path / "flat.ply", capture_of(), method)
    assert likeness(start, tmp_path / "flat.ply", capture_of()) > 28


def test_a_cropped_file_with_its_own_origin_and_a_higher_degree(tmp_path):
    scene, origin = Gaussians.load(MIP), (3.0, -20.0, 7.0)
    scene = scene[scene.means[:, 0] > scene.means[:, 0].median()]
    save(
        replace(scene, means=scene.means - torch.tensor(origin), origin=origin), tmp_path / "a.ply"
    )
    save(replace(scene, sh=scene.sh[:, :4]), tmp_path / "b.ply")
    start = started(tmp_path / "a.ply", capture_of(), sh_degree=1)
    assert start.sh_degree == 1 and likeness(start, tmp_path / "b.ply", capture_of()) > 50


@pytest.mark.parametrize(
    ("degrees", "shift", "scale"), [(90, 0, 1), (180, 0, 1), (0, 1e3, 1), (0, 0, 0.25)]
)
def test_a_file_in_other_coordinates_is_refused(tmp_path, degrees, shift, scale):
    turn = torch.from_numpy(Rotation.from_euler("x", degrees, degrees=True).as_matrix())
    move = Similarity(turn, torch.full((3,), shift).double(), scale)
    save(move(Gaussians.load(MIP)), tmp_path / "a.ply")
    with pytest.raises(CaptureError, match="other coordinates"):
        started(tmp_path / "a.ply", capture_of())


@pytest.mark.parametrize(("name", "cause"), [("pc.ply", "point cloud"), ("no.ply", "No such file")])
def test_what_is_no_splat_file_is_refused(name, cause):
    with pytest.raises(CaptureError, match=f"init-from.*{cause}"):
        started(STORED / "transforms" / name, capture_of())
