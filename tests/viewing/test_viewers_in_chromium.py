"""Both viewers, started by their commands and driven as a user would drive them."""

import base64
import io
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from aa_gaussians.cli import main
from aa_gaussians.runs.checkpoint import load_run

STATUS = re.compile(r"([\d,]+) Gaussians\s+\d+ ms for \d+ x \d+")
PATIENCE = 120

# On a slow machine viser lowers its canvas's resolution as it goes, so screenshots cannot be
# compared exactly. The frames that the page is given to show can. Fewer redraws spare the CPU.
KEEP_FRAMES = """
  const Plain = Blob;
  window.Blob = class extends Plain {
    constructor(parts, options) {
      super(parts, options);
      if (parts?.[0]?.[0] === 0xff) window.latest = { jpeg: parts[0], at: performance.now() };
    }
  };
  window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 50);
  window.cancelAnimationFrame = clearTimeout.bind(window);
"""
SETTLED = "quiet => window.latest && performance.now() - window.latest.at > quiet"
TAKE_FRAME = """() => {
  const { jpeg } = window.latest;
  window.latest = null;
  return btoa(Array.from(jpeg, (byte) => String.fromCharCode(byte)).join(""));
}"""


@contextmanager
def serving(program, *arguments):
    """Runs a command with a free port for "PORT", and gives its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(port) if argument == "PORT" else argument for argument in arguments]
    process = subprocess.Popen([Path(sys.executable).with_name(program), *arguments])
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            assert process.poll() is None and time.monotonic() < deadline
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


class Panel:
    """Each action returns the picture that the viewer settles on, as floats [H, W, 3]."""

    def __init__(self, page, address, side):
        self.page, self.side, self.picture = page, side, None
        page.set_viewport_size({"width": 840, "height": 480})
        page.add_init_script(KEEP_FRAMES)
        page.goto(address)

    def _row(self, label):
        exact = f'xpath=//label[text()="{label}"]/ancestor::div[2]'
        return self.page.locator(exact).locator("visible=true")

    def choose(self, label, option):
        self._row(label).locator("input").first.click()
        self.page.get_by_role("option", name=option, exact=True).click()
        return self.settled()

    def toggle(self, label):
        self._row(label).locator("input").click()
        return self.settled()

    def enter(self, label, value, index=0):
        self._row(label).locator("input:visible").nth(index).fill(str(value))
        self.page.keyboard.press("Enter")
        return self.settled()

    def drag(self):
        self.page.mouse.move(30, 200)
        self.page.mouse.down()
        self.page.mouse.move(130, 230, steps=3)
        self.page.mouse.up()
        return self.settled(2000)  # the camera glides on

    def count(self):
        self.page.wait_for_timeout(300)  # the text follows its frame
        return int(STATUS.search(self.page.inner_text("body"))[1].replace(",", ""))

    def settled(self, quiet_ms=0):
        """Waits for a new frame of full size and quality that no other follows for a while."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            self.page.wait_for_function(SETTLED, arg=quiet_ms, polling=50, timeout=1000 * PATIENCE)
            jpeg = Image.open(io.BytesIO(base64.b64decode(self.page.evaluate(TAKE_FRAME))))
            final = max(jpeg.size) == self.side and jpeg.quantization[0][0] <= 8  # quality 75
            picture = np.asarray(jpeg)[:400] / 255  # the height can vary by a pixel
            if final and not np.array_equal(picture, self.picture):
                self.picture, self.size = picture, jpeg.size
                return picture
        raise AssertionError("the picture did not change")

    def screenshot(self):
        """What the page really shows, at the frame's size."""
        box = self.page.locator("canvas[data-engine]").bounding_box()
        shown = Image.open(io.BytesIO(self.page.screenshot(clip=box))).convert("RGB")
        return np.asarray(shown.resize(self.size))[:400] / 255


def change(first, second):
    return np.abs(first - second).mean()


def ink(picture):
    return (1 - picture).mean()


def flatness(picture):
    """The share of pixels on the object that equal their neighbour to the right."""
    drawn = picture[:, 1:].min(axis=-1) < 0.8
    return (np.abs(np.diff(picture, axis=1)).max(axis=-1) < 0.02)[drawn].mean()


def is_grey(picture):
    return np.ptp(picture, axis=-1).mean() < 0.005


def use_shared_controls(panel):
    first = panel.picture
    assert not is_grey(first) and ink(first) > 0.02
    mip = panel.drag()
    assert change(mip, first) > 0.01
    assert change(panel.screenshot(), mip) < change(panel.screenshot(), first)

    # The 3D filter keeps Gaussians from getting thinner than training could see.
    assert change(panel.toggle("3D filter"), mip) > 5e-4
    assert change(panel.toggle("3D filter"), mip) < 2e-4
    for method in ("analytic", "aaa"):
        assert 0 < change(panel.choose("Method", method), mip) < 0.03
    panel.choose("Method", "mip")
    assert 0 < ink(panel.choose("Projection", "fisheye")) < 0.7 * ink(mip)
    fisheye = panel.picture
    assert 0 < ink(panel.choose("Projection", "equirectangular")) < 0.7 * ink(fisheye)
    panel.choose("Projection", "pinhole")

    # Zoomed out, one sample a pixel strays from the scene, and classic's dilation swells it.
    resolved = panel.enter("Zoom out", 16)
    assert flatness(resolved) > max(0.7, flatness(mip) + 0.1)
    single = panel.choose("Sub-pixels", "1")
    classic = panel.choose("Method", "classic")
    # Of all blocky pictures, the true average of each block is nearest in squares.
    assert np.square(resolved - mip).mean() < np.square(single - mip).mean()
    assert ink(single) < ink(classic)

    panel.choose("Method", "mip")
    split, middle = panel.toggle("Compare"), mip.shape[1] // 2
    assert change(split[:, : middle - 16], single[:, : middle - 16]) < 1e-3
    assert change(split[:, middle + 16 :], classic[:, middle + 16 :]) < 1e-3
    assert change(panel.enter("Divider", 0), classic) < 1e-3
    assert change(panel.choose("Method (right)", "mip"), single) < 1e-3
    sharp = panel.choose("Sub-pixels (right)", "auto")
    assert change(sharp, resolved) < 1e-3
    assert change(panel.toggle("3D filter (right)"), sharp) > 1e-4
    panel.toggle("Compare")
    return panel.enter("Zoom out", 1)


def use_outputs(panel, label, colour, alpha, rate):
    drawn = colour.min(axis=-1) < 0.6
    depth = panel.choose(label, "depth")
    assert change(depth[drawn], colour[drawn]) > 0.1 and depth[drawn].std(axis=0).max() > 0.02
    cover = panel.choose(label, alpha)
    empty = colour.min(axis=-1) > 0.99
    assert np.abs(np.median(cover[drawn], axis=0) - np.median(cover[empty], axis=0)).max() > 0.2
    assert change(panel.choose(label, rate)[drawn], cover[drawn]) > 0.1


def test_the_file_viewer(trained, page, tmp_path):
    # The methods draw a scene more alike the fewer of its Gaussians are thinner than a pixel.
    main(["export", str(trained("mip", 150)), str(tmp_path / "a.ply"), "--lossless"])
    with serving("aa-gaussians", "view", tmp_path / "a.ply", "--port", "PORT") as address:
        panel = Panel(page, address, 512)
        panel.enter("Max size", 512)
        colour = use_shared_controls(panel)
        use_outputs(panel, "Output", colour, "alpha", "sampling rate")
        panel.choose("Output", "colour")

        whole = panel.count()
        panel.toggle("Crop")
        assert ink(panel.enter("Crop size", 0.3, index=2)) < 0.8 * ink(colour)
        assert 0 < panel.count() < whole / 2
        slab = panel.picture
        assert change(panel.enter("Crop turn", 90), slab) > 0.005
        assert ink(panel.enter("Crop centre", 50)) < 1e-3 and panel.count() == 0
        assert np.median(panel.enter("Background", "#ff0000"), axis=(0, 1)).round().tolist() == [
            1,
            0,
            0,
        ]
        upright = panel.toggle("Crop")
        assert change(panel.choose("Up", "-z"), upright) > 0.01


def test_ns_viewer(trained, page):
    config = trained("mip") / "config.yml"
    with serving(
        "ns-viewer", "--load-config", config, "--viewer.websocket-port", "PORT"
    ) as address:
        panel = Panel(page, address, 512)
        page.get_by_role("button", name="Hide Train Cams").click(timeout=1000 * PATIENCE)
        panel.settled()
        page.mouse.move(200, 250)
        for _ in range(6):
            page.mouse.wheel(0, 500)  # nerfstudio starts with the camera inside the scene
        panel.settled(2000)
        colour = use_shared_controls(panel)
        use_outputs(panel, "Output type", colour, "accumulation", "sampling_rate")
        panel.choose("Output type", "rgb")

        whole = panel.count()
        assert ink(panel.toggle("Enable ")) > 0.5  # the crop box has a dark background of its own
        assert 0 < panel.count() < whole / 2


def test_watching_and_interrupting_frames_leaves_training_unchanged(trained, page, tmp_path):
    unwatched = trained("mip")
    config = yaml.load((unwatched / "config.yml").read_text(), Loader=yaml.Loader)
    parser = config.pipeline.datamanager.dataparser
    flags = ["--start-paused", "True", "--viewer.websocket-port", "PORT", "--output-dir", tmp_path]
    flags += ["--max-num-iterations", str(config.max_num_iterations)]
    flags += ["blender-data", "--data", parser.data, "--ply-path", parser.ply_path]
    with serving("ns-train", "mip-splatting", *flags) as address:
        panel = Panel(page, address, 512)
        panel.settled(500)
        panel.choose("Method", "classic")
        page.get_by_role("button", name="Resume Training").click()
        counts, deadline = set(), time.monotonic() + 3 * PATIENCE
        while not list(tmp_path.rglob("scores.json")) and time.monotonic() < deadline:
            page.mouse.move(200, 250)
            page.mouse.wheel(0, 20)
            page.wait_for_timeout(900)
            counts.update(STATUS.findall(page.inner_text("body")))
    assert len(counts) > 1, "the viewer showed the scene growing"
    watched = load_run(next(tmp_path.rglob("config.yml"))).scene
    torch.testing.assert_close(
        watched.tensors(), load_run(unwatched).scene.tensors(), rtol=0, atol=0
    )
