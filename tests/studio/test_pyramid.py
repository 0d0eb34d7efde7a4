import numpy as np
import pytest
from PIL import Image

from aa_gaussians.captures.pyramid import composite, downscale, downscale_mask
from aa_gaussians.training.draws import Draws

WHITE = (1.0, 1.0, 1.0)


def true_average(image, factor):
    height, width = image.shape[0] // factor, image.shape[1] // factor
    whole = image[: height * factor, : width * factor].astype(np.float64)
    return whole.reshape(height, factor, width, factor, -1).mean(axis=(1, 3))


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("factor", [2, 3, 8])
def test_a_level_is_the_average_of_what_is_seen_at_any_size(channels, factor):
    image = np.random.default_rng(0).integers(0, 256, (37, 53, channels), dtype=np.uint8)
    level = composite(downscale(image, factor), WHITE)
    assert np.abs(level - true_average(composite(image, WHITE), factor)).max() <= 1 / 255


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_published_levels_are_truncated_means_of_straight_rgba(factor):
    image = np.random.default_rng(1).integers(0, 256, (70, 64, 4), dtype=np.uint8)
    expected = np.floor(true_average(image, factor))
    assert np.array_equal(downscale(image, factor, "truncated"), expected)


def test_published_levels_of_lego_are_as_far_from_the_truth_as_is_known(shared):
    image = np.array(Image.open(shared / "data/lego/test/r_0.png"))
    truth = true_average(composite(image, WHITE), 8)
    ways = ("truncated", "average")
    error = [composite(downscale(image, 8, way), WHITE) - truth for way in ways]
    published, ours = (-10 * np.log10(np.square(each).mean()) for each in error)
    assert published == pytest.approx(38.2, abs=2) and ours > 60


def test_a_pixel_that_is_partly_masked_is_masked():
    mask = np.ones((17, 16), bool)
    mask[9, 0] = False
    assert downscale_mask(mask, 8).tolist() == [[True, True], [False, True]]


def test_every_view_is_drawn_once_before_any_twice():
    draws = Draws(7, [1], seed=3)
    epochs = [[draws[7 * epoch + n].view for n in range(7)] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert Draws(7, [1], seed=3)[19] == draws[19]


def test_levels_are_drawn_as_in_the_papers():
    draws = Draws(100, [8, 4, 2, 1], seed=0)
    levels = np.array([draws[n].level for n in range(40_000)])
    shares = [(levels == level).mean() for level in (1, 2, 4, 8)]
    assert shares == pytest.approx([0.475, 0.175, 0.175, 0.175], abs=0.008)
