import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from aa_gaussians import Camera
from aa_gaussians.upright import up_direction

WORLD = Rotation.from_rotvec([0.9, -1.7, 0.4])
UP = WORLD.apply([0.0, -1.0, 0.0])


def held(yaw, pitch, roll, shake=1.0):
    """Cameras at these angles in degrees, in a turned world, each off by about `shake` more."""
    angles = np.column_stack(np.broadcast_arrays(yaw, pitch, roll)).astype(float)
    angles += shake * np.random.default_rng(0).normal(size=angles.shape)
    viewmats = torch.eye(4).repeat(len(angles), 1, 1)
    to_world = WORLD * Rotation.from_euler("YXZ", angles, degrees=True)
    viewmats[:, :3, :3] = torch.from_numpy(to_world.inv().as_matrix())
    return [Camera(viewmat, torch.eye(3), 8, 8) for viewmat in viewmats]


RING, INDEX = np.linspace(0, 360, 60), np.arange(60)
CAPTURES = {
    "a ring that looks down": held(RING, -35, 0),
    "half way round a building, looking up": held(RING / 2, 20, 0),
    "one corner of a building": held(RING / 6, 20, 0, shake=0.5),
    "a third of the photos on their side": held(RING / 2, 20, 90 * (INDEX % 3 == 0)),
    "most on their side, either way": held(RING, -20, 90 * (INDEX % 3 - 1)),
    "a few held askew": held(RING / 2, 20, 35 * (INDEX % 7 == 0)),
    "straight down from a drone": held(RING, -90, 0),
    "all facing one way": held(0 * RING, 0, 0),
    "one way, to the last digit": held(0 * RING, 0, 0, shake=0),
    "one way, rolling": held(0, 0, np.linspace(-25, 25, 60)),
    "one way, some on their side": held(0, 0, 90 * (INDEX % 3 == 0)),
    "one camera": held([0], 0, 0, shake=0),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_up_is_level(name):
    up = up_direction(CAPTURES[name]).numpy()
    assert np.linalg.norm(up) == pytest.approx(1)
    assert np.degrees(np.arccos(min(up @ UP, 1))) < 1
