"""Images against the authors' kernels, the reference and gsplat."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gsplat.cuda._torch_impl import (
    _fully_fused_projection,
    _quat_scale_to_covar_preci,
    _spherical_harmonics,
)

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.check import LEAST_PSNR, awkward_camera, psnr, random_scene
from aa_gaussians.rendering import reference

NAMES = list(LEAST_PSNR)
BACKGROUND = (0.1, 0.6, 0.3)


def assert_matches_reference(scene, camera, method, device, least=None):
    least = least or LEAST_PSNR[Method.of(method).name]
    image = render(scene.to(device), camera, method, BACKGROUND)
    expected = reference.render(scene, camera, method, BACKGROUND)
    assert psnr(image.rgb, expected.rgb) >= least
    assert psnr(image.alpha, expected.alpha) >= least
    # Depth is a ratio, and means little where alpha is at the threshold.
    scale = expected.depth.max().clamp_min(1)
    weighted = [i.depth.cpu() * i.alpha.cpu() / scale for i in (image, expected)]
    assert psnr(*weighted) >= least
    assert (image.depth[image.alpha == 0] == 0).all()
    return expected


@pytest.mark.parametrize("name", ["close", "mid", "far", "unfiltered"])
@pytest.mark.parametrize("method", ["mip", "analytic"])
def test_golden_images(shared, device, name, method):
    data = {k: torch.from_numpy(v) for k, v in np.load(shared / f"golden/{name}.npz").items()}
    fields = [data[key].float() for key in ("means", "quats", "scales", "opacities", "sh")]
    scene = Gaussians(*fields, data.get("sampling_rates")).map(torch.Tensor.float)
    camera = Camera(data["viewmat"], data["K"], int(data["width"]), int(data["height"]))
    image = render(scene.to(device), camera, method, data["background"])
    assert psnr(image.rgb, data[f"{method}_rgb"]) >= LEAST_PSNR[method]
    assert psnr(image.alpha, data[f"{method}_alpha"]) >= LEAST_PSNR[method]


@pytest.mark.parametrize("size", [(53, 38), (1, 1), (17, 3), (32, 48)])
@pytest.mark.parametrize("method", NAMES)
def test_awkward_cameras(device, method, size):
    expected = assert_matches_reference(random_scene(150, 1), awkward_camera(*size), method, device)
    assert expected.alpha.max() > 0


@pytest.mark.parametrize("degree", range(4))
@pytest.mark.parametrize("count", [1, 15, 16, 129])
def test_any_count_and_sh_degree(device, count, degree):
    scene = random_scene(count, 2, size=0.2)
    scene.sh = scene.sh[:, : (degree + 1) ** 2]
    assert_matches_reference(scene, awkward_camera(20, 20), "mip", device)


@pytest.mark.parametrize("method", NAMES)
def test_no_gaussians(device, method):
    scene = random_scene(0, 0).to(device).map(torch.Tensor.requires_grad_)
    image = render(scene, awkward_camera(), method, BACKGROUND)
    assert torch.equal(image.rgb.cpu(), torch.tensor(BACKGROUND).expand(38, 53, 3))
    assert not image.alpha.any() and not image.depth.any()
    image.rgb.sum().backward()
    assert scene.sh.grad.shape == (0, 16, 3)


@pytest.mark.parametrize("method", NAMES)
def test_one_gaussian_covers_the_screen(device, method):
    scene = replace(
        random_scene(1, 3),
        quats=torch.tensor([[1.0, 0, 0, 0]]),
        scales=torch.tensor([[30.0, 20.0, 0.1]]),
        opacities=torch.ones(1),
    )
    assert assert_matches_reference(scene, awkward_camera(), method, device).alpha.min() > 0.9


@pytest.mark.parametrize(
    "method",
    [
        Method("mip", filter_3d=False, filter_2d=0.3),
        Method("classic", filter_2d=0.0),
        Method("analytic", filter_3d=False),
        Method("aaa", filter_3d=False),
        Method("aaa", sort_per_pixel=False),
        Method("aaa", evaluate_3d=False),
        Method("aaa", evaluate_3d=False, sort_per_pixel=False),
    ],
    ids=str,
)
def test_ablations(device, method):
    scene, camera = random_scene(150, 4), awkward_camera()
    expected = assert_matches_reference(scene, camera, method, device)
    assert psnr(expected.rgb, render(scene.to(device), camera, method.name, BACKGROUND).rgb) < 50


@pytest.mark.parametrize("method", NAMES)
def test_a_camera_may_carry_a_scale(device, method):
    camera = awkward_camera()
    camera.viewmat[:3] *= 2.5
    assert_matches_reference(random_scene(80, 5), camera, method, device)


def test_classic_agrees_with_gsplat(device):
    scene, camera = random_scene(60, 6), awkward_camera()
    scene.opacities *= 0.3  # so that no pixel stops early
    covariances, _ = _quat_scale_to_covar_preci(scene.quats, scene.scales, compute_preci=False)
    _, centres, depths, conics, _ = _fully_fused_projection(
        scene.means, covariances, camera.viewmat[None], camera.K[None], camera.width, camera.height
    )
    colours = (_spherical_harmonics(3, scene.means - camera.position, scene.sh) + 0.5).clamp_min(0)
    x, y = torch.meshgrid(torch.arange(53) + 0.5, torch.arange(38) + 0.5, indexing="xy")
    expected = torch.zeros(38, 53, 3)
    for i in depths[0].argsort(descending=True):
        (a, b, c), dx, dy = conics[0, i], x - centres[0, i, 0], y - centres[0, i, 1]
        alpha = scene.opacities[i] * torch.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)
        expected = torch.lerp(expected, colours[i], (alpha * (alpha >= 1 / 255))[..., None])
    assert psnr(render(scene.to(device), camera, "classic").rgb, expected) >= 60


@pytest.mark.parametrize(
    "sigmas", [(1, 1), (0.2, 0.2), (3, 0.5), (0.5, 3), (300, 0.02), (5000, 5000), (5000, 1.05)]
)
@pytest.mark.parametrize("angle", [0, math.pi / 4, 1e-4])
def test_analytic_is_stable_where_the_axes_are_not(device, sigmas, angle):
    camera = Camera.look_at((0, 0, -1), (0, 0, 0), (0, -1, 0), 100, 21, 21)
    scene = Gaussians(
        torch.zeros(1, 3),
        torch.tensor([[math.cos(angle / 2), 0, 0, math.sin(angle / 2)]]),
        torch.tensor([[*sigmas, 1e-3]]) / 100,
        torch.tensor([0.9]),
        torch.ones(1, 1, 3),
    )
    assert assert_matches_reference(scene, camera, "analytic", device).alpha.max() > 0.02
    scene = scene.to(device).map(torch.Tensor.requires_grad_)
    render(scene, camera, "analytic").rgb[3:, 8:].sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in scene.tensors().values())
    assert scene.quats.grad.abs().max() < 1e4 and scene.scales.grad.abs().max() > 0


def test_the_wide_window_is_nearer_the_true_integral_than_the_logistic():
    sigma = torch.tensor([1.12, 2.0, 10.0], dtype=torch.float64)[:, None]
    u = sigma * torch.linspace(0, 4, 200)
    ndtr = torch.special.ndtr
    truth = math.sqrt(2 * math.pi) * sigma * (ndtr((u + 0.5) / sigma) - ndtr((u - 0.5) / sigma))
    ours, papers = (
        (window(u, sigma) - truth).abs().amax(1)
        for window in (reference.window_integral, reference.logistic_window)
    )
    assert (ours < papers).all() and (ours < 1e-3).all()


@pytest.mark.parametrize("opacity", [1.0, 0.2])
@pytest.mark.parametrize("shape", [(300, 0.15, 1.0), (1000, 0.1, 1.0), (600, 0.3, 1.2)])
def test_aaa_sorts_heavily_overlapping_needles(main_device, shape, opacity):
    scene, camera = random_scene(shape[0], 1, *shape[1:]), awkward_camera(40, 32)
    scene.opacities *= opacity
    expected = assert_matches_reference(scene, camera, "aaa", main_device)
    by_centres = render(
        scene.to(main_device), camera, Method("aaa", sort_per_pixel=False), BACKGROUND
    )
    # The order matters less among faint Gaussians, but a wrong one must still fail.
    assert psnr(by_centres.rgb, expected.rgb) < (35 if opacity == 1 else LEAST_PSNR["aaa"])


@pytest.mark.parametrize("corner", [(600, 130), (620, 560), (780, 320)])
@pytest.mark.parametrize("method", ["mip", "aaa"])
def test_crops_of_playbot(main_device, playbot, method, corner):
    scene, camera = playbot
    K = camera.K.clone()
    K[:2, 2] -= torch.tensor(corner)
    points = (scene.means @ camera.viewmat[:3, :3].T + camera.viewmat[:3, 3]) @ K.T
    reach = 16 + 3.5 * scene.scales.amax(1) * 1100 / points[:, 2]
    nearby = scene[(points[:, :2] / points[:, 2:] - 12).abs().amax(1) < reach]
    crop = Camera(camera.viewmat, K, 24, 24)
    assert assert_matches_reference(nearby, crop, method, main_device).alpha.mean() > 0.5


@pytest.mark.parametrize("projection", ["equirectangular", "fisheye"])
def test_aaa_all_around_the_camera(device, projection):
    scene = random_scene(250, 7, size=0.06)
    # On the seam, and at both poles.
    scene.means[:3] = torch.tensor([[0, 0, -0.7], [0, 0.7, 0], [0.01, -0.7, 0]])
    scene.opacities[:3], scene.scales[:3] = 0.9, 0.1
    focal = 72 / (2 * math.pi) * (1 if projection == "equirectangular" else 0.9)
    K = torch.tensor([[focal, 0, 36], [0, focal, 18], [0, 0, 1]])
    camera = Camera(torch.eye(4), K, 72, 36, projection)
    expected = assert_matches_reference(scene, camera, "aaa", device)
    if projection == "equirectangular":
        edges = expected.alpha[18, 0], expected.alpha[18, -1], *expected.alpha[[0, -1]].amin(1)
        assert min(edges) > 0.5
    with pytest.raises(ValueError, match="needs method 'aaa'"):
        render(scene.to(device), camera, "mip")
