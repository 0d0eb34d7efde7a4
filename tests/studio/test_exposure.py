import torch
from nerfstudio.model_components.lib_bilagrid import BilateralGrid, color_correct
from nerfstudio.model_components.lib_bilagrid import slice as slice_grid

from aa_gaussians.evaluation.colours import fit_colours
from aa_gaussians.training.corrections.grids import apply_grid


def test_a_grid_corrects_as_splatfactos_does():
    random = torch.Generator().manual_seed(0)
    rgb = torch.rand(21, 34, 3, generator=random)
    grid = 0.2 * torch.randn(12, 4, 5, 6, generator=random)
    stock = BilateralGrid(1, grid_X=6, grid_Y=5, grid_W=4)
    stock.grids.data += grid.view(4, 3, 4, 5, 6).transpose(0, 1).flatten(0, 1)
    xy = torch.meshgrid(torch.linspace(0, 1, 34), torch.linspace(0, 1, 21), indexing="xy")
    expected = slice_grid(stock, torch.stack(xy, -1)[None], rgb[None], torch.tensor(0))["rgb"]
    torch.testing.assert_close(apply_grid(grid, rgb), expected[0])


def test_the_colour_fit_is_splatfactos_and_also_takes_grey_images():
    image = 0.1 + 0.7 * torch.rand(30, 30, 3, generator=torch.Generator().manual_seed(0))
    truth = image.pow(torch.tensor([0.8, 1.0, 1.3])) * 0.9
    expected = color_correct(image, truth)
    torch.testing.assert_close(fit_colours(image, truth, None), expected, atol=1e-4, rtol=0)
    grey = image[..., :1].expand(-1, -1, 3)
    torch.testing.assert_close(fit_colours(grey, 0.5 * grey, None), 0.5 * grey, atol=1e-4, rtol=0)
