import shutil
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from scenes import FACADE_PLACE
from scipy.spatial.transform import Rotation

from aa_gaussians import Camera
from aa_gaussians.demo.scene import surface_points, trace, write_dataset, write_points


@pytest.fixture(autouse=True)
def tunnel(monkeypatch):
    """Stands in for viser's, so that no test can publish anything."""
    stub = MagicMock()
    stub.return_value.on_connect.side_effect = lambda connected: connected(1)
    stub.return_value.get_url.return_value = "https://shared.example"
    monkeypatch.setattr("viser._viser.ViserTunnel", stub)
    return stub


@pytest.fixture(scope="session")
def node_modules():
    folder = Path(__file__).resolve().parents[1] / "node_modules"
    if not folder.is_dir() or not shutil.which("node"):
        pytest.skip("needs node, and `npm ci --ignore-scripts --prefix tests`")
    return folder


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    flags = [
        "--enable-unsafe-swiftshader",
        "--use-angle=swiftshader",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A page that can reach only this machine."""
    page = browser.new_page()
    page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
    yield page
    page.close()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the folder of a short run of a method on the demo scene, at 160 pixels."""
    from aa_gaussians.studio.demo import train_blender

    data, runs = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("runs")
    write_dataset(data, 160, 24, 2)
    write_points(data / "points.ply", 6000)
    return cache(
        lambda method, steps=400: train_blender(data, data / "points.ply", runs, method, steps)
    )


@pytest.fixture(scope="session")
def facade(tmp_path_factory):
    """A COLMAP capture of the demo scene from one side, so far from the origin in every frame."""
    folder = tmp_path_factory.mktemp("captures") / "my door"
    model, offset = folder / "sparse" / "0", np.array(FACADE_PLACE)
    model.mkdir(parents=True)
    (folder / "images").mkdir()
    poses = []
    for index in range(1, 17):
        turn = 0.07 * index
        eye = [4 * np.cos(turn), 4 * np.sin(turn), 1 + 0.5 * (index % 2)]
        camera = Camera.look_at(eye, (0, 0, -0.1), (0, 0, 1), 150, 128, 96)
        rgba = trace(camera, samples=2)
        pixels = (255 * rgba[..., :3] * rgba[..., 3:]).byte().numpy()
        Image.fromarray(pixels).save(folder / "images" / f"{index:02d}.png")
        rotation = Rotation.from_matrix(camera.viewmat[:3, :3].double().numpy())
        pose = [*np.roll(rotation.as_quat(), 1), *-rotation.apply(eye + offset)]
        poses.append(f"{index} {' '.join(map(str, pose))} 1 {index:02d}.png\n\n")
    (model / "cameras.txt").write_text("1 PINHOLE 128 96 150 150 64 48\n")
    (model / "images.txt").write_text("".join(poses))
    points, colours = (each.numpy() for each in surface_points(3000))
    rows = np.column_stack([np.arange(1, 3001), points + offset, 255 * colours, np.zeros(3000)])
    np.savetxt(model / "points3D.txt", rows, "%d %f %f %f %d %d %d %f")
    return folder


@pytest.fixture(scope="session")
def facade_run(facade, tmp_path_factory):
    """The folder of a short run on it, from COLMAP's points alone, which is quicker."""
    from nerfstudio.scripts.train import main

    from aa_gaussians.studio.config import GaussianTrainerConfig

    config = GaussianTrainerConfig.for_method("mip-splatting")
    config.data, config.output_dir = facade, tmp_path_factory.mktemp("runs")
    config.max_num_iterations, config.vis = 300, "tensorboard"
    config.pipeline.model.stereo_seeds = False
    main(config)
    return config.get_base_dir()
