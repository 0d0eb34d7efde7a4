import io
import math
from dataclasses import replace

import pytest
import torch
from torchmetrics.functional.image import structural_similarity_index_measure

from aa_gaussians import Camera, Gaussians, Method, render
from aa_gaussians.check import awkward_camera, random_scene, relative_error
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.native.loss import image_loss, photometric_loss, reference_loss, ssim
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.protocol import Protocol
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.initialise import initial_gaussians
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.recipe import Recipe
from aa_gaussians.training.state import scene_from_state, unpack_parameters
from aa_gaussians.training.strategies import Strategy, mcmc

WHITE = (1.0, 1.0, 1.0)


def orbit(count, side=32):
    angles = [2 * math.pi * i / count for i in range(count)]
    eyes = [(4 * math.sin(a), math.sin(3 * a), 4 * math.cos(a)) for a in angles]
    return [Camera.look_at(eye, (0, 0, 0), (0, -1, 0), 1.2 * side, side, side) for eye in eyes]


def photograph(camera, seed=5):
    image = render(random_scene(40, seed, size=0.15), camera, background=WHITE).rgb
    return (image.clamp(0, 1) * 255).round().byte()


@pytest.mark.parametrize("size", [(1, 1), (7, 9), (70, 45), (131, 66)])
@pytest.mark.parametrize("kind", ["rgb", "rgba", "float", "masked", "mostly equal"])
def test_loss_and_its_gradient(device, size, kind):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(*size, 3, generator=generator)
    target = torch.randint(256, (*size, 3 + (kind == "rgba")), generator=generator).byte()
    mask = torch.rand(size, generator=generator) > 0.3 if kind == "masked" else None
    if kind == "float":
        target = target / 255
    if kind == "mostly equal":
        image[5:], target[5:] = 1, 255
    expected = reference_loss(image.requires_grad_(), target, (0.2, 0.4, 1.0), mask, 0.3)
    expected.backward()
    gradient = torch.full_like(image, math.nan, device=device)
    mask = None if mask is None else mask.to(device)
    loss = photometric_loss(
        image.to(device), target.to(device), (0.2, 0.4, 1.0), mask, 0.3, gradient
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    assert (gradient.cpu() - image.grad).norm() <= 1e-3 * image.grad.norm()


def test_ssim_agrees_with_torchmetrics(device):
    a = photograph(orbit(1, 75)[0])[:50] / 255
    b = (a + 0.05 * torch.randn(a.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    batches = (image.permute(2, 0, 1)[None] for image in (a, b))
    expected = structural_similarity_index_measure(*batches, data_range=1.0)
    assert ssim(a.to(device), b.to(device)) == pytest.approx(expected.item(), abs=1e-4)


def test_sampling_rates(device):
    distant = Camera.look_at((0, 0, -200), (0, 0, 0), (0, -1, 0), 50, 1, 1)
    cameras = [awkward_camera(), *orbit(3), orbit(2, 90)[1], distant]
    means = 6 * random_scene(301, 0).means
    seen, rates = [], []
    for camera in cameras:
        x, y, z = camera.K @ (camera.viewmat[:3, :3] @ means.T + camera.viewmat[:3, 3:])
        off_centre = torch.maximum(
            (x / z / camera.width - 0.5).abs(), (y / z / camera.height - 0.5).abs()
        )
        seen.append((z > 0.01) & (off_centre <= 0.65))
        rates.append(camera.K.diagonal()[:2].max() / z)
    seen, rates = torch.stack(seen), torch.stack(rates)
    highest = rates.where(seen, 0).amax(0)
    counted = seen & (rates >= highest / 32)
    assert (counted != seen).any()
    expected = torch.stack([highest, rates.where(counted, math.inf).amin(0)])
    ever = seen.any(0)
    assert 20 < ever.sum() < 280
    expected[:, ~ever] = expected[:, ever].amin(1, keepdim=True)
    assert torch.allclose(
        sampling_rates(means.to(device), camera_table(cameras)).cpu(), expected, rtol=1e-4
    )


@pytest.mark.parametrize("exchange", [False, True])
@pytest.mark.parametrize("name", ["mip", "analytic", "aaa"])
def test_the_fused_step_is_autograd_and_torchs_adam(device, name, exchange):
    camera, target = awkward_camera(32, 24), photograph(awkward_camera(32, 24))
    recipe = Recipe(
        densify=False,
        opacity_decay=0.01,
        use_scale_regularization=True,
        max_gauss_ratio=4,
        means_lr_by_size=0.0,
    )
    reduce = (lambda tensor: None) if exchange else None
    scene = random_scene(140, 1).to(device)
    fitter = Fitter(
        scene, [camera], Method(name), replace(recipe, scale_decay=0.0), 100, reduce=reduce
    )
    start = {k: v.clone() for k, v in fitter.state_dict()["parameters"]["values"].items()}
    *geometry, sh = start.values()
    leaves = [t.clone().requires_grad_() for t in (*geometry, sh[:, :1], sh[:, 1:])]
    adam = torch.optim.Adam([{"params": [leaf]} for leaf in leaves], eps=1e-15)
    for step in range(1, 4):
        means, quats, scales, opacities, *colours = leaves
        rates = fitter.scene().sampling_rates
        scene = Gaussians(
            means, quats, scales.exp(), opacities.sigmoid(), torch.cat(colours, 1), rates
        )
        rgb = render(scene, camera, name, WHITE).rgb.cpu()
        loss = reference_loss(rgb, target, ssim_weight=0.3, l2_weight=8.0)
        ratio = scene.scales.amax(1) / scene.scales.amin(1)
        adam.zero_grad()
        (loss + 0.01 * (scene.opacities.mean() + ratio.clamp_min(4).mean())).backward()
        for group, rate in zip(
            adam.param_groups, fitter.optimizer_settings()["rates"], strict=True
        ):
            group["lr"] = rate * (1 - 0.9**step)
        adam.step()
        assert fitter.step(camera, target.to(device), WHITE).item() == pytest.approx(
            loss.item(), rel=1e-3
        )

        values = fitter.state_dict()["parameters"]["values"]
        expected = [*leaves[:4], torch.cat(leaves[4:], 1)]
        for (field, value), wanted in zip(values.items(), expected, strict=True):
            error = relative_error(value - start[field], (wanted.detach() - start[field]).cpu())
            # After the first step, the moments' 16 bits show.
            assert error < (1e-3 if step == 1 else 1e-2), (field, step)


def test_the_second_moment_decays_although_it_has_16_bits():
    camera = awkward_camera(8, 8)
    scene = random_scene(64, 0)
    fitter = Fitter(scene, [camera], Method(), replace(Recipe.fine_tune(), sparse_adam=False), 1000)
    moments = fitter.state_dict()["parameters"]["moments"]["sh"].fill_(0x3F80)  # 0 and 1.0
    nothing = torch.zeros(8, 8, dtype=torch.bool)
    for _ in range(1000):
        fitter.step(camera, torch.zeros(8, 8, 3), WHITE, nothing)
    second = (moments << 16).view(torch.float32)
    assert second.mean() == pytest.approx(0.999**1000, rel=0.02) and second.std() < 0.04


@pytest.mark.parametrize("name", ["mip", "analytic", "aaa"])
def test_statistics_are_the_screen_gradients(main_device, name):
    # The left half pulls one way and the right half the other: only the absolute sum sees both.
    camera = Camera.look_at((0, 0, -4), (0, 0, 0), (0, -1, 0), 400, 32, 32)
    one = replace(random_scene(1, 0), means=torch.zeros(1, 3), scales=torch.full((1, 3), 0.03))
    one = replace(one, sh=torch.ones(1, 1, 3), opacities=torch.tensor([0.5])).to(main_device)

    def statistics(target):
        fitter = Fitter(one, [camera], Method(name), replace(Recipe.fine_tune(), ssim_lambda=0), 9)
        scene = fitter.scene().map(lambda tensor: tensor.clone().requires_grad_())
        (render(scene, camera).rgb.cpu() - target).abs().mean().backward()
        fitter.step(camera, target.to(main_device), (0, 0, 0))
        pull = scene.means.grad[0, :2].norm().item() * 4 / 400 * 16
        return *fitter.state_dict()["parameters"]["statistics"][0].tolist(), pull

    even = statistics(torch.ones(32, 32, 3))
    lopsided = statistics(torch.ones(32, 32, 3) * (torch.arange(32) < 16)[:, None])
    assert even[0] < 1e-3 * even[1] and even[2] == 1
    assert lopsided[0] == pytest.approx(lopsided[3], rel=1e-3)
    assert even[1] == pytest.approx(math.sqrt(2) * lopsided[0], rel=1e-2)


def new_fitter(name="mip", steps=400, **options):
    cameras = orbit(12)
    points = random_scene(60, 9).means
    scene = initial_gaussians(cameras, points, None, 0)
    published = options.pop("as_published", False)
    fitter = Fitter(
        scene, cameras, Method(name), Recipe(**options), steps, protocol=Protocol.of(published)
    )
    return fitter, [(camera, photograph(camera)) for camera in cameras]


def train(fitter, views, until):
    counts = []
    while fitter.steps_done < until:
        fitter.step(*views[fitter.steps_done * 5 % len(views)], WHITE)
        counts.append(len(fitter))
    return counts


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("strategy", ["adaptive", "mcmc"])
@pytest.mark.parametrize("name", ["mip", "analytic", "aaa", "classic"])
def test_either_strategy_trains_any_method_up_to_the_cap(name, strategy, as_published):
    fitter, views = new_fitter(
        name, 1200, strategy=strategy, max_gaussians=300, as_published=as_published
    )
    counts = train(fitter, views, 1200)
    assert counts[0] == 60 and max(counts) == 300
    scores = [psnr(render(fitter.scene(), c, background=WHITE).rgb, t / 255) for c, t in views]
    assert min(scores) > 25
    assert fitter.scene().sh_degree == 3


@pytest.mark.parametrize("strategy", ["adaptive", "mcmc"])
def test_a_resumed_fit_equals_an_unbroken_one(strategy):
    (whole, views), (resumed, _) = (new_fitter(strategy=strategy) for _ in range(2))
    train(whole, views, 93)
    file = io.BytesIO()
    torch.save(whole.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    train(whole, views, 250)
    train(resumed, views, 250)
    for name, tensor in scene_from_state(resumed.state_dict()).tensors().items():
        assert torch.equal(tensor, getattr(whole.scene(), name))


def test_sh_degrees_are_added_without_densification():
    fitter, views = new_fitter(steps=60, densify=False, sh_degree=2)
    assert set(train(fitter, views, 20)) == {60}
    assert fitter.scene().sh_degree == 2


def test_mcmc_noise_moves_only_transparent_gaussians(device):
    camera, scene = awkward_camera(8, 8), random_scene(400, 0, elongation=0)
    scene.opacities = torch.tensor([0.9, 0.001]).repeat(200)
    recipe = Recipe(strategy="mcmc", max_gaussians=400)
    fitter = Fitter(scene.to(device), [camera], Method(), recipe, 30_000)
    fitter.state_dict()["parameters"]["values"]["opacities"][:] = scene.opacities.logit()
    before, noise = fitter.scene().map(torch.clone), fitter.optimizer_settings()["noise"]
    nothing = torch.zeros(8, 8, dtype=torch.bool, device=device)
    fitter.step(camera, torch.zeros(8, 8, 3, device=device), WHITE, nothing)
    moved, faint = fitter.scene().means - before.means, before.opacities < 0.5
    assert moved[~faint].abs().max() < 1e-6
    spread = noise * (0.08 * mcmc.INITIAL_SHRINK) ** 2 / (1 + math.exp(-100 * (0.005 - 0.001)))
    assert moved[faint].std().item() == pytest.approx(spread, rel=0.1)


def test_mcmc_copies_keep_the_peak_and_the_integral():
    opacity, copies = torch.tensor([0.1, 0.5, 0.95, 0.999]), torch.tensor([2, 3, 8, 51])
    each, factor = mcmc.shared_out(opacity, copies)
    x = torch.linspace(-8, 8, 4001)[:, None]
    blended = 1 - (1 - each * torch.exp(-0.5 * (x / factor) ** 2)) ** copies
    assert torch.allclose(blended.amax(0), opacity, atol=1e-5)
    assert torch.allclose(blended.sum(0), (opacity * torch.exp(-0.5 * x**2)).sum(0), rtol=1e-3)


def test_morton_order_brings_neighbours_together_despite_outliers():
    scene = random_scene(20_000, 0)
    scene.means[0] = 1e6
    means = Parameters.of(scene).in_morton_order().values["means"]
    assert (
        means.diff(dim=0).norm(dim=1).median() < 0.1 * scene.means.diff(dim=0).norm(dim=1).median()
    )
    assert torch.equal(means.sort(0).values, scene.means.sort(0).values)


@pytest.mark.parametrize("option", [{"max_gaussians": 0}, {"sh_degree": 4}, {"scale_lr": math.nan}])
def test_a_wrong_setting_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        new_fitter(**option)


@pytest.mark.parametrize("exchange", [False, True])
def test_a_loss_in_python_steps_as_autograd_does(device, exchange):
    camera, target = awkward_camera(32, 24), photograph(awkward_camera(32, 24)).to(device)

    def loss(image, scene):
        geometry = (image.depth - 3).square().mean() + image.alpha.mean()
        return image_loss(image.rgb, target) + 0.1 * geometry + scene.scales.mean()

    reduce = (lambda tensor: None) if exchange else None
    fitter = Fitter(random_scene(140, 1).to(device), [camera], "mip", Recipe(), 9000, reduce=reduce)
    parameters = unpack_parameters(fitter.state_dict()["parameters"])
    leaves = {k: v.clone().requires_grad_() for k, v in parameters.values.items()}
    scene = replace(parameters, values=leaves).scene(Method())
    expected = loss(render(scene, camera, background=WHITE), scene)
    expected.backward()
    assert fitter.step_on(loss, camera, WHITE).item() == pytest.approx(expected.item(), rel=1e-5)
    for name, leaf in leaves.items():  # Adam's first moment is a tenth of the gradient
        first = (parameters.moments[name] & -0x10000).view(torch.float32)
        assert relative_error(10 * first, leaf.grad.cpu()) < 5e-3, name
    assert (parameters.statistics[:, 1] > 0).sum() > 50


def test_the_loss_in_python_densifies_as_the_fused_one_does():
    (fused, views), (in_python, _) = (
        new_fitter(steps=200, ssim_lambda=0.2, l2_lambda=0.0) for _ in range(2)
    )
    train(fused, views, 60)
    for step in range(60):
        camera, target = views[step * 5 % len(views)]
        in_python.step_on(lambda image, _, t=target: image_loss(image.rgb, t), camera, WHITE)
    assert len(fused) > 120 and len(in_python) == pytest.approx(len(fused), rel=0.05)


def test_a_loss_without_a_gradient_is_refused():
    fitter, views = new_fitter()
    with pytest.raises(ValueError, match="computed in torch from its arguments"):
        fitter.step_on(lambda image, scene: image.rgb.detach().mean(), views[0][0])


def test_a_strategy_of_ones_own_is_scheduled_and_resumed():
    class OneMore(Strategy):
        rounds = 0

        def densify(self, parameters, moment):
            self.rounds += 1
            return parameters.take(torch.arange(len(parameters) + 1) % len(parameters))

        def state_dict(self):
            return {"rounds": self.rounds}

        def load_state_dict(self, state):
            self.rounds = state["rounds"]

    scene, cameras = random_scene(30, 0), orbit(2)
    first, second = (Fitter(scene, cameras, "mip", Recipe(), 60, strategy=OneMore()) for _ in "12")
    train(first, [(camera, photograph(camera)) for camera in cameras], 60)
    second.load_state_dict(first.state_dict())
    assert len(second) - 30 == second.strategy.rounds == len(first.plan.rounds) > 3


def test_seeds_over_the_cap_are_sized_after_thinning():
    points, cameras = random_scene(8000, 0).means, orbit(2)
    many, few = (initial_gaussians(cameras, each, None, 0) for each in (points, points[:200]))
    kept = Fitter(many, cameras, "mip", Recipe(max_gaussians=200), 10).scene()
    assert kept.scales.median().item() == pytest.approx(few.scales.median().item(), rel=0.15)


def test_as_published_the_near_plane_hides_splats_and_aaa_does_not_filter_the_unseen():
    camera = Camera.look_at((0, 0, 0), (0, 0, 1), (0, -1, 0), 20, 16, 16)
    scene = replace(random_scene(2, 0), means=torch.tensor([[0, 0, 0.15], [0, 0, 2.0]]))
    scene = replace(scene, scales=torch.full((2, 3), 0.01), opacities=torch.full((2,), 0.9))

    def fitted(name, as_published):
        protocol = Protocol.of(as_published)
        fitter = Fitter(scene, [camera], name, Recipe(densify=False), 100, protocol=protocol)
        fitter.step(camera, torch.zeros(16, 16, 3))
        drawn = fitter.state_dict()["parameters"]["statistics"][0, 2]
        return drawn.item(), fitter.scene().sampling_rates[0].item()

    assert fitted("mip", False) == fitted("aaa", False) == (1, pytest.approx(20 / 0.15))
    assert fitted("mip", True) == (0, 10)
    assert fitted("aaa", True) == (1, math.inf)


def test_a_larger_gaussian_takes_a_longer_step(device):
    camera = Camera.look_at((0, 0, -4), (0, 0, 0), (0, -1, 0), 100, 64, 32)
    scene = replace(random_scene(2, 0), means=torch.tensor([[-0.6, 0, 0], [0.6, 0, 0]]))
    scene = replace(scene, scales=torch.tensor([[0.02, 0.01, 0.01], [0.02, 0.08, 0.01]]))
    recipe = Recipe(densify=False, means_lr=1e-3, means_lr_by_size=0.5)
    fitter = Fitter(scene.to(device), [camera], "mip", recipe, 100)
    fitter.step(camera, photograph(camera).to(device), WHITE)
    small, large = (fitter.scene().means.cpu() - scene.means).abs().amax(dim=1)
    assert large / small == pytest.approx(2, rel=0.02)
