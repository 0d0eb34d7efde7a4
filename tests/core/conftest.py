import pytest
import torch

from aa_gaussians import Camera, Gaussians
from aa_gaussians.native import backend


def _using(request):
    """Sends the test's work to one back end, and gives the device that its tensors must be on."""
    if request.param == "cuda" and (obstacle := backend.cuda_obstacle()):
        pytest.skip(obstacle)
    emulated = request.param == "emulated"
    module = request.getfixturevalue("emulator") if emulated else backend.load(request.param)
    with backend.using(module):
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


_GPUS = ["emulated", *["cuda"] * torch.cuda.is_available()]
device = pytest.fixture(params=[*backend.cpu_backends(), *_GPUS], name="device")(_using)


@pytest.fixture(params=[backend.cpu_backends()[0], *_GPUS])
def main_device(request):
    """As `device`, with only the fastest CPU back end."""
    yield from _using(request)


@pytest.fixture(scope="session")
def playbot(shared):
    camera = Camera.look_at((1.3, -1, -1.3), (0, -0.45, 0), (0, -1, 0), 1100, 1280, 720)
    return Gaussians.load(shared / "data/splats/playbot"), camera
