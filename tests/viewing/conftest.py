import shutil
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from aa_gaussians.demo.scene import write_dataset, write_points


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
    """A page that can reach only this machine: nerfstudio's viewer asks the web for its logo."""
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
