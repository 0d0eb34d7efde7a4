import math

import pytest
import torch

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
