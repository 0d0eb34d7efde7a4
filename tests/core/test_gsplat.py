"""`aa_gaussians.gsplat` against gsplat's own torch reference, in float64."""

import inspect
from dataclasses import replace
from unittest import mock

import gsplat
import pytest
import torch
from gsplat.cuda import _torch_impl as theirs

from aa_gaussians import render, render_features
from aa_gaussians.check import awkward_camera, random_scene, relative_error
from aa_gaussians.gsplat import rasterization, sampling_rates

WIDTH, HEIGHT, COUNT = 26, 19, 60
CAMERA = awkward_camera(WIDTH, HEIGHT)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def arguments(colors=(COUNT, 3), device="cpu"):
    """Two cameras, one of them inside the scene. Opacities stay under 0.99, where we cap alpha."""
    scene, viewmats = random_scene(COUNT, 3, size=0.12), CAMERA.viewmat.repeat(2, 1, 1)
    viewmats[1, :3, 3] += torch.tensor([0.3, 0, -2.6])
    scene.scales[::7, 0] *= -1  # gsplat's own image-fitting example lets this happen
    tensors = {
        **{name: getattr(scene, name) for name in ("means", "quats", "scales")},
        "opacities": 0.98 * scene.opacities,
        "colors": 0.5 * normal(*colors),
        "viewmats": viewmats,
    }
    tensors = {name: tensor.to(device).requires_grad_() for name, tensor in tensors.items()}
    return tensors | {"Ks": CAMERA.K.repeat(2, 1, 1).to(device), "width": WIDTH, "height": HEIGHT}


def projected(given, rasterize_mode="classic", **options):
    means, quats, scales, viewmats, Ks = (
        given[name].double() for name in ("means", "quats", "scales", "viewmats", "Ks")
    )
    covariances, _ = theirs._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    *values, dimming = theirs._fully_fused_projection(
        means, covariances, viewmats, Ks, WIDTH, HEIGHT, calc_compensations=True, **options
    )
    opacities = given["opacities"] * (dimming if rasterize_mode == "antialiased" else dimming**0)
    names = ("radii", "means2d", "depths", "conics", "opacities")
    return dict(zip(names, (*values, opacities), strict=True))


def weights_without_cuda(alphas, ray_indices, n_rays):
    """nerfacc's scan, with the two thresholds that gsplat applies in the kernel that feeds it."""
    alphas = alphas.where(alphas >= 1 / 255, 0).view(n_rays, -1)
    behind = (1 - alphas).cumprod(dim=1)
    return (alphas * behind / (1 - alphas) * (behind > 1e-4)).flatten(), None


def reference(given, sh_degree=None, render_mode="RGB", backgrounds=None, **options):
    """gsplat's steps, with every pixel paired with every Gaussian in place of its CUDA tiling."""
    info, colors = projected(given, **options), given["colors"].double()
    if sh_degree is not None:
        rays = given["means"] - given["viewmats"].double().inverse()[:, None, :3, 3]
        colors = theirs._spherical_harmonics(sh_degree, rays, colors.expand(2, -1, -1, -1))
        colors = (colors + 0.5).clamp_min(0)
    channels = [colors.expand(2, -1, -1)] * render_mode.startswith("RGB")
    channels += [info["depths"][..., None]] * render_mode.endswith("D")
    depths = info["depths"]
    drawn = (depths > options.get("near_plane", 0.01)) & (depths < options.get("far_plane", 1e10))
    cameras, pixels, ranks = torch.cartesian_prod(*map(torch.arange, (2, WIDTH * HEIGHT, COUNT))).T
    ids = depths.argsort(dim=1)[cameras, ranks]
    # Each pair has its own copy of its Gaussian, so that its share of the gradient can be read.
    values = (info["means2d"], info["conics"], info["opacities"] * drawn, torch.cat(channels, -1))
    pairs = [value[cameras, ids] for value in values]
    with mock.patch("nerfacc.render_weight_from_alpha", weights_without_cuda):
        both = (value.expand(2, *value.shape) for value in pairs)
        indices = (torch.arange(len(ids)), pixels, cameras)
        image, alphas = theirs.accumulate(*both, *indices, WIDTH, HEIGHT)
    if render_mode.endswith("ED"):
        image = torch.cat([image[..., :-1], image[..., -1:] / alphas.clamp_min(1e-10)], dim=-1)
    if backgrounds is not None:
        behind = torch.cat([backgrounds, torch.zeros(2, image.shape[-1] - len(backgrounds.T))], 1)
        image = image + (1 - alphas) * behind[:, None, None]

    def record(shares):
        info["grad"], info["absgrad"] = (
            torch.zeros_like(info["means2d"]).index_put((cameras, ids), part, accumulate=True)
            for part in (shares, shares.abs())
        )

    pairs[0].register_hook(record)
    return image, alphas, info


def loss_of(image, alphas):
    # Expected depth is weighted by alpha, as it jumps where alpha leaves 0.
    pixels = torch.cat([image * alphas, alphas], dim=-1)
    return (pixels * normal(*pixels.shape).to(pixels)).sum()


def leaves(given):
    return {name: x for name, x in given.items() if torch.is_tensor(x) and x.requires_grad}


CASES = {
    "plain": ((COUNT, 3), {}),
    "splatfacto": ((COUNT, 16, 3), {"sh_degree": 2, "rasterize_mode": "antialiased"}),
    "harmonics and depth": ((2, COUNT, 16, 3), {"sh_degree": 3, "render_mode": "RGB+ED"}),
    "channels": ((2, COUNT, 5), {"render_mode": "RGB+D", "backgrounds": normal(2, 5)}),
    "depth": ((COUNT, 3), {"render_mode": "D", "eps2d": 0.1}),
    "planes": ((COUNT, 3), {"render_mode": "ED", "near_plane": 0.7, "far_plane": 3.4}),
}


@pytest.mark.parametrize("case", CASES)
def test_images_and_gradients_are_gsplats(main_device, case):
    shape, options = CASES[case]
    given, ours = arguments(shape), arguments(shape, main_device)
    wanted, wanted_alphas, wanted_info = reference(given, **options)
    moved = {k: v.to(main_device) if torch.is_tensor(v) else v for k, v in options.items()}
    image, alphas, info = rasterization(**ours, **moved, packed=False, absgrad=True)
    torch.testing.assert_close(image.cpu(), wanted.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(alphas.cpu(), wanted_alphas.float(), atol=1e-4, rtol=0)

    info["means2d"].retain_grad()
    loss_of(wanted, wanted_alphas).backward()
    loss_of(image, alphas).backward()
    given["viewmats"].grad[:, 3] = 0  # gsplat inverts the constant row 0 0 0 1 along with the rest
    for name, leaf in leaves(given).items():
        if leaf.grad is not None:
            assert relative_error(ours[name].grad, leaf.grad) < 1e-3, name
    for name in ("grad", "absgrad"):
        assert relative_error(getattr(info["means2d"], name), wanted_info[name]) < 1e-3, name


@pytest.mark.parametrize(
    ("mode", "lens"), [("classic", "pinhole"), ("antialiased", "pinhole"), ("aaa", "fisheye")]
)
def test_info_is_gsplats(mode, lens):
    given, options = arguments(), {"rasterize_mode": mode, "camera_model": lens}
    wanted = projected(given, **options, eps2d=0 if mode == "aaa" else 0.3)
    _, _, info = rasterization(**given, **options, packed=False)
    seen, in_front = wanted["radii"] > 0, wanted["depths"] > 0.01
    assert 0.3 < seen.float().mean() < 0.95
    assert torch.equal(info["radii"][in_front], wanted["radii"][in_front])
    for name in ("means2d", "depths", "conics", "opacities"):
        assert relative_error(info[name][seen], wanted[name][seen]) < 1e-4, name
    assert (info["width"], info["height"], info["n_cameras"]) == (WIDTH, HEIGHT, 2)


def test_packing_keeps_the_rows_that_are_seen():
    results = []
    for packed in (False, True):
        image, alphas, info = rasterization(**arguments(), packed=packed, absgrad=True)
        info["means2d"].retain_grad()
        loss_of(image, alphas).backward()
        results.append(info | {"grad": info["means2d"].grad, "absgrad": info["means2d"].absgrad})
    whole, packed = results
    rows = (packed["camera_ids"], packed["gaussian_ids"])
    assert torch.equal(torch.stack(rows, dim=1), whole["radii"].nonzero())
    for name in ("radii", "means2d", "depths", "conics", "opacities", "grad", "absgrad"):
        assert torch.equal(packed[name], whole[name][rows]), name


def test_a_loss_on_info_reaches_the_means_once():
    gradients = []
    for draw in (reference, lambda given: rasterization(**given, packed=False)):
        image, alphas, info = draw(given := arguments())
        seen = info["radii"] > 0
        extra = info["means2d"][seen].sum() + info["depths"][seen].sum()
        (loss_of(image, alphas) + extra).backward()
        gradients.append(given["means"].grad)
    assert relative_error(*reversed(gradients)) < 1e-3


def test_radii_follow_a_later_gsplat(monkeypatch):
    given = arguments()
    wanted = projected(given)
    monkeypatch.setattr(gsplat, "__version__", "1.5.3")
    radii = rasterization(**given, packed=False)[2]["radii"]
    seen = (radii > 0).all(dim=-1)
    assert radii.shape == (2, COUNT, 2) and seen.sum() > COUNT
    # They are the sides of the box within which alpha reaches 1/255.
    a, b, c = wanted["conics"].unbind(-1)
    variances = torch.stack([c, a], dim=-1) / (a * c - b * b)[..., None]
    reach = (2 * (255 * wanted["opacities"]).log()[..., None] * variances).sqrt()
    assert torch.equal(radii[seen], reach.ceil().int()[seen])


def test_radius_clip_leaves_small_splats_out():
    given = arguments()
    given |= {"viewmats": given["viewmats"][:1], "Ks": given["Ks"][:1]}
    large = rasterization(**given, packed=False)[2]["radii"][0] > 4
    image, _, info = rasterization(**given, radius_clip=4)
    assert torch.equal(info["gaussian_ids"], large.nonzero()[:, 0]) and 5 < large.sum() < COUNT - 5
    expected = rasterization(**given | {"opacities": given["opacities"] * large})[0]
    torch.testing.assert_close(image, expected, atol=0.012, rtol=0)  # tails from beyond the edge


def test_batches_of_scenes_are_drawn_apart():
    one = arguments()
    other = one | {"means": one["means"] + 0.2, "colors": -one["colors"]}
    both = {k: torch.stack([v, other[k]]) if torch.is_tensor(v) else v for k, v in one.items()}
    image, _, info = rasterization(**both)
    for index, given in enumerate((one, other)):
        alone, _, its = rasterization(**given)
        assert torch.equal(image[index], alone)
        for name in ("camera_ids", "gaussian_ids", "means2d"):
            assert torch.equal(info[name][info["batch_ids"] == index], its[name])


def test_harmonics_have_any_number_of_channels():
    given = arguments((COUNT, 9, 3))
    image = rasterization(**given, sh_degree=2)[0]
    doubled = rasterization(**given | {"colors": given["colors"].repeat(1, 1, 2)}, sh_degree=2)[0]
    torch.testing.assert_close(doubled, image.repeat(1, 1, 1, 2))


@pytest.mark.parametrize(
    ("mode", "lens"),
    [("mip", "pinhole"), ("analytic", "pinhole"), ("aaa", "pinhole"), ("aaa", "fisheye")],
)
def test_our_modes_are_our_methods(mode, lens):
    scene, camera = random_scene(COUNT, 3, size=0.03), replace(CAMERA, projection=lens)
    cameras = (camera.viewmat[None], camera.K[None], WIDTH, HEIGHT)
    scene.sampling_rates = sampling_rates(scene.means, *cameras)
    depths = scene.means @ camera.viewmat[2, :3] + camera.viewmat[2, 3]
    assert (scene.sampling_rates * depths).median().item() == pytest.approx(1.1 * WIDTH, rel=1e-4)
    fields = (scene.means.requires_grad_(), scene.quats, scene.scales, scene.opacities, scene.sh)
    options = {"rasterize_mode": mode, "camera_model": lens, "render_mode": "RGB+ED"}
    image, _, info = rasterization(
        *fields, *cameras, sh_degree=3, absgrad=True, sampling_rates=scene.sampling_rates, **options
    )
    expected = render(scene, camera, mode)
    depth = expected.depth
    if lens == "fisheye":
        along_axis = render_features(scene, camera, depths[:, None], mode)[..., 0]
        depth = along_axis / expected.alpha.clamp_min(1e-10)
    torch.testing.assert_close(image[0], torch.dstack([expected.rgb, depth]))
    info["means2d"].retain_grad()
    image[..., :3].square().sum().backward()
    signed, absolute = info["means2d"].grad.abs(), info["means2d"].absgrad
    assert 0 < signed.sum() < absolute.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"sparse_grad": True},
        {"distributed": True},
        {"covars": torch.zeros(COUNT, 3, 3)},
        {"camera_model": "ortho"},
        {"camera_model": "fisheye"},
        {"render_mode": "RGB-d"},
        {"rasterize_mode": "ewa"},
        {"sh_degree": 4},
        {"with_ut": True},
        {"radial_coeffs": torch.zeros(2, 6)},
        {"global_z_order": False},
        {"rolling_shutter": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_is_unsupported_is_refused_by_name(options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        rasterization(**arguments(), **options)


@pytest.mark.parametrize(
    "wrong",
    [
        {"quats": torch.zeros(COUNT, 3)},
        {"opacities": torch.zeros(COUNT, 1)},
        {"colors": torch.zeros(COUNT, 16, 3)},
        {"colors": None},
        {"viewmats": torch.eye(4)},
        {"Ks": torch.eye(3)[None]},
        {"backgrounds": torch.zeros(2, 4)},
        {"sampling_rates": torch.ones(COUNT + 1)},
        {"eps2d": 0.2, "rasterize_mode": "aaa"},
        {"colour": 1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        rasterization(**arguments() | wrong)


def test_gsplats_tile_lists_are_refused_by_name():
    with pytest.raises(KeyError, match=r"does not support.*isect_ids"):
        rasterization(**arguments())[2]["isect_ids"]


def test_every_argument_of_gsplats_is_taken_in_its_place_at_its_default():
    parameters = inspect.signature(gsplat.rasterization).parameters
    ours = inspect.signature(rasterization).parameters.values()
    in_place = [p.name for p in ours if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert in_place == list(parameters)[: len(in_place)]
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    assert torch.equal(rasterization(**arguments(), **defaults)[0], rasterization(**arguments())[0])
