import os
from pathlib import Path

import pytest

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
