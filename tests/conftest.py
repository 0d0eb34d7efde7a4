import os
import sys
from pathlib import Path

import pytest
from core import native_builds

# Tests never download the LPIPS weights, nor spend minutes on them where they are on disk.
os.environ["AA_GAUSSIANS_LPIPS"] = "off"
os.environ["AA_GAUSSIANS_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The folder of real scenes and golden images that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real scenes and golden images in ../shared")
    return folder


@pytest.fixture(scope="session")
def emulator():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    return native_builds.load(native_builds.build("emulator", ["_emulated"])[0])
