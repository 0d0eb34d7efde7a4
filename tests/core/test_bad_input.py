import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import hostile
import native_builds
import pytest
import torch

from aa_gaussians import Camera, Method, render, render_features
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.native import backend


@pytest.mark.parametrize("method", hostile.METHODS, ids=str)
@pytest.mark.parametrize("check", hostile.CHECKS)
def test_hostile_scenes(device, check, method):
    check(method, device)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer the Linux way")
def test_native_code_is_clean_under_address_sanitizer():
    targets = [f"_{name}" for name in ("emulated", *backend.cpu_backends())]
    modules = native_builds.build("sanitized", targets, "-DAAG_SANITIZE=ON")
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0"
    result = subprocess.run(
        [sys.executable, hostile.__file__, *modules],
        env=os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("clean") == len(targets)


@pytest.mark.parametrize("method", ["classic", "mip", "analytic", "aaa"])
def test_a_gaussian_of_no_size_leaves_other_pixels_alone(device, method):
    scene, camera = random_scene(40, 0).to(device), awkward_camera()
    scene.scales[0] = 0
    changed = (render(scene, camera, method).rgb - render(scene[1:], camera, method).rgb).abs()
    assert (changed.amax(2) > 1e-6).sum() <= (16 if method == "classic" else 0)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("means", torch.zeros(5, 2)),
        ("means", torch.zeros(5, 3).numpy()),
        ("quats", torch.zeros(4, 4)),
        ("scales", torch.zeros(5, 3, dtype=torch.float64)),
        ("opacities", torch.zeros(5, 1)),
        ("opacities", torch.tensor(1.0)),
        ("sh", torch.zeros(5, 5, 3)),
        ("sh", torch.zeros(5, 1, 3, device="meta")),
        ("sampling_rates", torch.ones(6)),
    ],
)
def test_a_wrong_scene_names_the_field(field, value):
    with pytest.raises((TypeError, ValueError), match=f"scene.{field}"):
        render(replace(random_scene(5, 0), **{field: value}), awkward_camera())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("width", 0),
        ("height", -3),
        ("width", 10**9),
        ("height", 20.5),
        ("viewmat", torch.eye(3)),
        ("viewmat", torch.diag(torch.tensor([1.0, 1, 0, 1]))),
        ("viewmat", torch.full((4, 4), math.nan)),
        ("viewmat", awkward_camera().viewmat.T),
        ("K", torch.zeros(3, 3)),
        ("K", awkward_camera().K.T),
        ("K", torch.eye(3, dtype=torch.int64)),
        ("projection", "orthographic"),
        ("near", 0),
        ("near", math.nan),
        ("near", None),
    ],
)
def test_a_wrong_camera_names_the_field(field, value):
    with pytest.raises((TypeError, ValueError), match=f"camera.{field}"):
        render(random_scene(5, 0), replace(awkward_camera(), **{field: value}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("method", "ewa"),
        ("method", ""),
        ("background", (1, 1)),
        ("background", (0, 0, math.nan)),
        ("background", "red"),
        ("subpixels", 0),
        ("subpixels", 1.5),
        ("subpixels", 10_000),
    ],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        render(random_scene(5, 0), awkward_camera(), **{name: value})


@pytest.mark.parametrize("hidden_by", [1.0, math.nan, -math.inf])
def test_a_negative_scale_is_refused(hidden_by):
    scene = random_scene(50, 0)
    scene.scales[17, 1], scene.scales[3, 0] = -2.5, hidden_by
    for draw in (render, partial(render_features, features=scene.means)):
        with pytest.raises(ValueError, match=r"1 of the 150 .* scene.scales .* logarithms"):
            draw(scene, awkward_camera())


@pytest.mark.parametrize(
    "features",
    [
        torch.zeros(5),
        torch.zeros(4, 2),
        torch.zeros(5, 0),
        torch.zeros(5, 2).double(),
        torch.zeros(5, 2).numpy(),
        torch.zeros(5, 2, device="meta"),
    ],
)
def test_wrong_features_are_named(features):
    with pytest.raises((TypeError, ValueError), match="features"):
        render_features(random_scene(5, 0), awkward_camera(), features)


def test_too_many_pixels_are_refused():
    with pytest.raises(ValueError, match="over the limit"):
        render(random_scene(5, 0), awkward_camera(30_000, 30_000))


def test_too_much_overlap_is_refused_before_memory_runs_out():
    # Needles along the diagonal: each one's box is the whole image, a billion tiles in all.
    scene = random_scene(1, 0)[torch.zeros(16_000, dtype=torch.long)]
    scene.means[:], scene.quats[:] = 0, torch.tensor([0.924, 0, 0, 0.383])
    scene.scales[:], scene.opacities[:] = torch.tensor([10, 1e-3, 1e-3]), 0.9
    camera = Camera.look_at((0, 0, -3), (0, 0, 0), (0, -1, 0), 4096, 4096, 4096)
    with pytest.raises(ValueError, match="2\\^28 tiles"):
        render(scene, camera, "classic")
    assert render(scene[:2], camera.scaled(0.01), "classic").alpha.max() > 0.5


def test_a_negative_filter_is_refused():
    with pytest.raises(ValueError, match="filter_2d"):
        Method("mip", filter_2d=-0.1)


def test_strided_tensors_render_like_contiguous_ones():
    scene, camera = random_scene(40, 0), awkward_camera()
    strided = scene.map(lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0])
    assert torch.equal(render(strided, camera).rgb, render(scene, camera).rgb)
