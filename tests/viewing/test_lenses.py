"""nerfstudio's cameras, held against the rays that nerfstudio itself casts for them."""

import pytest
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from torch.nn.functional import normalize

from aa_gaussians import Gaussians, Method
from aa_gaussians.demo.scene import orbit
from aa_gaussians.gaussians import SH_C0
from aa_gaussians.method import TRAITS
from aa_gaussians.studio.cameras import lens_rays, to_camera
from aa_gaussians.viewing.lenses import render_through

POSE = (orbit(3, 8)[1].viewmat.inverse() * torch.tensor([1, -1, -1, 1]))[None, :3]


def cameras(kind, fx, fy, distortion=None):
    params = None if distortion is None else torch.tensor([distortion])
    return Cameras(POSE, fx, fy, 64.0, 32.0, 128, 64, params, kind)


LENSES = {
    "pinhole": cameras(CameraType.PERSPECTIVE, 90.0, 70.0),
    "barrel": cameras(CameraType.PERSPECTIVE, 90.0, 70.0, [-0.2, 0.05, 0, 0, 0.01, -0.02]),
    "fisheye": cameras(CameraType.FISHEYE, 33.0, 30.0),
    "distorted fisheye": cameras(CameraType.FISHEYE, 33.0, 30.0, [0.05, 0.01, 0, 0, 0, 0]),
    "equirectangular": cameras(CameraType.EQUIRECTANGULAR, 64.0, 64.0),
}


def stock_rays(lens):
    return lens.generate_rays(camera_indices=0, keep_shape=True).directions


@pytest.mark.parametrize("name", LENSES)
def test_rays_are_nerfstudios(name):
    camera, rays = to_camera(LENSES[name]), lens_rays(LENSES[name])
    rays = normalize(camera.rays() if rays is None else rays, dim=-1) @ camera.viewmat[:3, :3]
    torch.testing.assert_close(rays, stock_rays(LENSES[name]), atol=1e-4, rtol=0)
    torch.testing.assert_close(camera.position, POSE[0, :, 3])


@pytest.mark.parametrize(
    "method", [*map(Method, TRAITS), Method("aaa", sort_per_pixel=False)], ids=str
)
@pytest.mark.parametrize("name", LENSES)
def test_a_sphere_coloured_by_direction_shows_each_pixels_ray(name, method):
    steps = torch.arange(20_000) + 0.5
    z, turn = 1 - 2 * steps / len(steps), steps * 2.399963
    out = torch.stack([(1 - z * z).sqrt() * turn.cos(), (1 - z * z).sqrt() * turn.sin(), z], dim=1)
    quats = torch.tensor([1.0, 0, 0, 0]).repeat(len(out), 1)
    sizes, opacities = torch.full_like(out, 0.06), torch.full_like(z, 0.9)
    sphere = Gaussians(POSE[0, :, 3] + 3 * out, quats, sizes, opacities, out[:, None] / 2 / SH_C0)
    lens = LENSES[name]
    image = render_through(sphere, to_camera(lens), method, rays=lens_rays(lens))
    rays = stock_rays(lens)
    assert (2 * image.rgb - 1 - rays).abs().max() < 0.1
    assert image.alpha.min() > 0.97
    depth = 3 * (rays @ -POSE[0, :, 2]) if name in ("pinhole", "barrel") else 3
    assert (image.depth / depth - 1).abs().max() < 0.06


@pytest.mark.parametrize("kind", [CameraType.ORTHOPHOTO, CameraType.VR180_L, CameraType.FISHEYE624])
def test_other_cameras_are_refused_by_name(kind):
    with pytest.raises(ValueError, match=kind.name):
        to_camera(cameras(kind, 50.0, 50.0))
