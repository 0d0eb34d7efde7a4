import math

import pytest
import torch

from aa_gaussians import Fitter, Recipe
from aa_gaussians.check import awkward_camera, random_scene
from aa_gaussians.native.loss import photometric_loss, reference_loss


def test_the_squared_error_term(device):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(70, 45, 3, generator=generator, requires_grad=True)
    target = torch.randint(256, (70, 45, 3), generator=generator).byte()
    mask = torch.rand(70, 45, generator=generator) > 0.3
    squares = ((image - target / 255) * mask[..., None]).square().mean()
    expected = reference_loss(image, target, mask=mask) + 6 * squares
    expected.backward()
    gradient = torch.full_like(image, math.nan, device=device)
    image_there, target_there, mask_there = (t.to(device) for t in (image, target, mask))
    loss = photometric_loss(
        image_there, target_there, mask=mask_there, gradient=gradient, l2_weight=6
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert reference_loss(image, target, mask=mask, l2_weight=6).item() == pytest.approx(
        expected.item()
    )
    assert (gradient.cpu() - image.grad).norm() <= 1e-3 * image.grad.norm()


@pytest.mark.parametrize("stored", [False, True])
def test_a_means_step_follows_its_size(device, stored):
    scene, camera = random_scene(150, 1, elongation=1.5).to(device), awkward_camera()
    target = torch.full((camera.height, camera.width, 3), 0.3, device=device)

    def first_step(**pace):
        reduce = (lambda tensor: None) if stored else None
        fitter = Fitter(scene, [camera], "mip", Recipe.fine_tune(), 100, reduce=reduce)
        settings = fitter.optimizer_settings() | {"rates": [0.1] * 6} | pace
        fitter.optimizer_settings = lambda: settings
        fitter.step(camera, target)
        return (fitter.scene().means - scene.means).cpu()

    plain, paced = first_step(size_power=0.0), first_step(size_power=1.5, log_size=-1.0)
    pace = (1.5 * (scene.scales.cpu().amax(1).log() + 1)).clamp(-2, 2.5).exp()
    assert pace.min() < 0.14 and pace.max() > 12 and plain.abs().max() > 0.005
    torch.testing.assert_close(paced, plain * pace[:, None], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (70, 45), (66, 131)])
def test_the_loss_applies_a_photos_exposure(device, size):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(*size, 3, generator=generator)
    target = torch.randint(256, (*size, 3), generator=generator).byte()
    mask = torch.rand(size, generator=generator) > 0.3
    rows = 0.7 + torch.rand(size[0], 1, 1, generator=generator)
    columns = 0.7 + torch.rand(size[1], 3, generator=generator)
    shown = (image * rows * columns).clamp(max=1).requires_grad_()
    expected = reference_loss(shown, target, mask=mask, l2_weight=6)
    expected.backward()
    wanted = shown.grad * rows * columns  # clipped pixels have a gradient too

    gains = torch.cat([rows.flatten(), columns.flatten()]).to(device)
    image, target, mask = (t.to(device) for t in (image, target, mask))
    gradient = torch.full_like(image, math.nan)
    loss = photometric_loss(image, target, mask=mask, gradient=gradient, l2_weight=6, gains=gains)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient.cpu() - wanted).norm() <= 1e-3 * wanted.norm()
    with pytest.raises(ValueError, match="gains"):
        photometric_loss(image, target, gains=gains[1:])
