from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import psnr, speckled
from scipy.spatial.transform import Rotation

from aa_gaussians import Gaussians, Method, render
from aa_gaussians.cli import main
from aa_gaussians.demo.scene import orbit
from aa_gaussians.export.run import export_run
from aa_gaussians.formats.common import recorded_up
from aa_gaussians.runs.checkpoint import Run

CAMERAS = orbit(6, 96)
TURN = torch.from_numpy(Rotation.from_rotvec([0.9, -1.7, 0.4]).as_matrix())
METHODS = [
    Method("mip"),
    Method("mip", filter_3d=False, filter_2d=0.3),
    Method("classic"),
    Method("analytic"),
    Method("analytic", filter_3d=False),
    Method("aaa"),
    Method("aaa", sort_per_pixel=False),
]


def run_of(scene, turn=TURN, shift=(0.3, -2.0, 1.0), scale=0.2):
    transform = torch.cat([turn, torch.tensor(shift).double()[:, None]], dim=1)
    return Run(scene, CAMERAS, transform, scale, (1.0, 1.0, 1.0), 0)


def in_dataset(camera, run, origin=(0.0, 0.0, 0.0)):
    """The camera as the dataset lists it."""
    view, turn = camera.viewmat.double(), run.transform[:, :3]
    shift = run.transform[:, 3] + turn @ torch.tensor(origin, dtype=torch.float64)
    viewmat = torch.eye(4)
    viewmat[:3, :3] = view[:3, :3] @ turn
    viewmat[:3, 3] = view[:3, :3] @ shift + view[:3, 3] / run.scale
    return replace(camera, viewmat=viewmat)


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_an_export_seen_from_the_datasets_poses_is_the_model(tmp_path, capsys, method, lossless):
    run = run_of(speckled(method))
    export_run(run, tmp_path / "a.ply", lossless)
    loaded = Gaussians.load(tmp_path / "a.ply")
    assert loaded.method == method
    assert (loaded.sampling_rates is not None) == (lossless or method.name == "aaa")
    assert ("draw this file differently" in capsys.readouterr().out) == (
        method.name in ("analytic", "aaa")
    )
    for camera in CAMERAS[::2]:
        assert psnr(render(loaded, in_dataset(camera, run)).rgb, render(run.scene, camera).rgb) > 60
    np.testing.assert_allclose(recorded_up(tmp_path / "a.ply"), TURN[2], atol=1e-5)


def test_lossless_keeps_the_image_with_sub_pixels_too(tmp_path):
    run, far = run_of(speckled(Method("mip"))), CAMERAS[1].scaled(1 / 4)
    export_run(run, tmp_path / "a.ply", lossless=True)
    image = render(Gaussians.load(tmp_path / "a.ply"), in_dataset(far, run), subpixels="auto").rgb
    assert psnr(image, render(run.scene, far, subpixels="auto").rgb) > 70


@pytest.mark.parametrize(("turn", "scale"), [(-TURN, 1.0), (TURN, 1e-3)], ids=["mirror", "mm"])
def test_mirrored_and_millimetre_datasets(tmp_path, turn, scale):
    run = run_of(speckled(Method("mip")), turn, scale=scale)
    export_run(run, tmp_path / "a.ply")
    image = render(Gaussians.load(tmp_path / "a.ply"), in_dataset(CAMERAS[1], run)).rgb
    assert psnr(image, render(run.scene, CAMERAS[1]).rgb) > 60


def test_a_far_dataset_gets_a_near_origin_in_place_of_rounded_positions(tmp_path):
    run = run_of(speckled(Method("mip")), shift=(5e5, 4e6, 100.0))
    export_run(run, tmp_path / "a.ply")
    line = (tmp_path / "a.ply").read_bytes().split(b"aa-gaussians origin ")[1].split(b"\n")[0]
    camera = in_dataset(CAMERAS[1], run, [float(word) for word in line.split()])
    image = render(Gaussians.load(tmp_path / "a.ply"), camera).rgb
    assert psnr(image, render(run.scene, CAMERAS[1]).rgb) > 60


def test_the_printed_psnr_is_that_of_the_file(tmp_path, capsys):
    run = run_of(speckled(Method("mip")))
    printed = export_run(run, tmp_path / "a.spz")
    assert f"{printed:.1f} dB" in capsys.readouterr().out
    loaded = Gaussians.load(tmp_path / "a.spz")
    scores = [
        psnr(
            render(loaded, in_dataset(camera, run), background=run.background).rgb,
            render(run.scene, camera, background=run.background).rgb,
        )
        for camera in CAMERAS
    ]
    assert printed == pytest.approx(np.mean(scores), abs=1) and printed > 40


def test_aaa_is_adapted_for_spz_which_cannot_hold_its_rates(tmp_path):
    export_run(run_of(speckled(Method("aaa"))), tmp_path / "a.spz", steps=10)
    assert Gaussians.load(tmp_path / "a.spz").method == Method("mip", False, 0.3)


def test_non_finite_gaussians_are_left_out_and_counted(tmp_path, capsys):
    scene = speckled(Method("classic"))
    scene.means[3, 1], scene.sh[5, 2, 0] = torch.nan, torch.inf
    export_run(run_of(scene), tmp_path / "a.ply")
    assert len(Gaussians.load(tmp_path / "a.ply")) == len(scene) - 2
    assert "Left out 2 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("a.obj", [], "must be a file whose name ends in"),
        ("a.spz", ["--lossless"], "needs a .ply"),
        ("a.ply", ["--lossless", "--for", "0.3"], "cannot be --lossless"),
    ],
)
def test_a_refused_export_leaves_the_earlier_file(trained, tmp_path, name, flags, cause):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(SystemExit, match=cause):
        main(["export", str(trained("mip")), str(tmp_path / name), *flags])
    assert (tmp_path / name).read_text() == "earlier"
