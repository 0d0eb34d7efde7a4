"""A viewer's command in a process of its own, and its page driven as a user would drive it."""

import base64
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from viser_client import PATIENCE

DESKTOP, PHONE = (840, 480), (390, 700)
COUNT = re.compile(r"([\d,]+) Gaussians\s+\d+ ms for \d+ x \d+")

RUN_WITHOUT_TUNNEL = """
import runpy, signal, sys, viser._viser
viser._viser.ViserTunnel = None
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# Software WebGL is dear, so nothing is drawn until a screenshot is wanted. The tests look at the
# frames that the page is given to show.
WATCH = """
  window.ticks = 0;
  window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 40);
  window.cancelAnimationFrame = clearTimeout.bind(window);
  (function tick() { window.ticks++; requestAnimationFrame(tick); })();
  for (const name of ["clear", "drawArrays", "drawElements", "drawElementsInstanced"]) {
    const real = WebGL2RenderingContext.prototype[name];
    WebGL2RenderingContext.prototype[name] = function (...args) {
      if (window.drawing) real.apply(this, args);
    };
  }
  const Plain = Blob;
  window.Blob = class extends Plain {
    constructor(parts, options) {
      super(parts, options);
      if (parts?.[0]?.[0] === 0xff) window.latest = parts[0];
    }
  };
  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (data, ...rest) {
    if (data?.message?.type === "ViewerCameraMessage") {
      // viser 1.0 sends the canvas's pixels, which it thins out as it goes on a slow machine.
      const { clientWidth, clientHeight } = document.querySelector("canvas[data-engine]");
      if ("image_width" in data.message) {
        Object.assign(data.message, { image_width: clientWidth, image_height: clientHeight });
      }
      window.camera = data.message;
      window.moved = window.ticks;
    }
    return post.call(this, data, ...rest);
  };
  window.violations = [];
  addEventListener("securitypolicyviolation", (event) => window.violations.push(event.blockedURI));
  addEventListener("DOMContentLoaded", () => {
    const style = document.head.appendChild(document.createElement("style"));
    style.textContent = "* { transition: none !important; animation: none !important }";
    style.textContent += "* { caret-color: transparent !important }";
    style.textContent += "[role=tooltip] { display: none }";
    // A download's notice lies where the drags start.
    style.textContent += ".mantine-Notifications-root { display: none }";
  });
"""
STILL = "() => window.latest && window.ticks > window.moved + 10"
TAKE_FRAME = """() => {
  const jpeg = window.latest;
  window.latest = null;
  return btoa(Array.from(jpeg, (byte) => String.fromCharCode(byte)).join(""));
}"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@contextmanager
def serving(folder, program, *arguments, ends_itself=False):
    """Gives the address that a command prints. Afterwards it must end cleanly, or on Ctrl-C."""
    log = folder / f"{program}.log"
    command = [
        sys.executable,
        "-u",
        "-c",
        RUN_WITHOUT_TUNNEL,
        Path(sys.executable).with_name(program),
    ]
    with log.open("w") as stream:
        process = subprocess.Popen([*command, *arguments], stdout=stream, stderr=stream, cwd=folder)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"(http://127\.0\.0\.1:\d+)\s", log.read_text())

    try:
        yield until(address)[1]
        if not ends_itself:
            process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) in ((0,) if ends_itself else (0, 130))
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


class Panel:
    """Each change returns the picture that the viewer settles on, as floats [H, W, 3]."""

    def __init__(self, page, address, size):
        self.page, self.picture, self.faults = page, None, []
        page.set_default_timeout(1000 * PATIENCE)
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("request", lambda request: self._check_request(request.url, address))
        page.add_init_script(WATCH)
        page.goto(address)

    def _check_request(self, url, address):
        if urlsplit(url).scheme not in ("blob", "data") and not url.startswith(f"{address}/"):
            self.faults.append(url)

    def check_faults(self):
        """The page raised no error, and neither asked nor tried to ask for anything outside."""
        faults = self.faults + self.page.evaluate("window.violations")
        assert faults == [], faults

    def row(self, label, index=0):
        exact = f'xpath=//label[text()="{label}"]/ancestor::div[2]'
        return self.page.locator(exact).locator("visible=true").nth(index)

    def pick(self, label, option):
        self.row(label).locator("input").first.click()
        self.page.get_by_role("option", name=option, exact=True).click()
        self._pause()

    def tick(self, label):
        self.row(label).locator("input").click()
        self._pause()

    def fill(self, label, value, index=0):
        self.row(label).locator("input:visible").nth(index).fill(str(value))
        self.page.keyboard.press("Enter")
        self._pause()

    def click(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).locator("visible=true").last.click()
        self._pause()

    def _pause(self):
        """viser sends one change in 50 ms and drops all but the last, so go at a person's pace."""
        self.page.evaluate("new Promise((done) => setTimeout(() => setTimeout(done, 60), 60))")

    def choose(self, label, option):
        self.pick(label, option)
        return self.settled()

    def toggle(self, label):
        self.tick(label)
        return self.settled()

    def enter(self, label, value, index=0):
        self.fill(label, value, index)
        return self.settled()

    def type_red(self, label):
        """Key by key, so that the page sees each unfinished colour."""
        field = self.row(label).locator("input").first
        field.fill("")
        field.press_sequentially("#ff0000")
        field.press("Enter")
        field.blur()
        self.settled(lambda picture: np.abs(picture[0, 0] - (1, 0, 0)).max() < 0.02)
        until(lambda: field.input_value() in ("#ff0000", "rgb(255, 0, 0)"))  # viser 0.2.7 and 1.0
        return self.picture

    def drag(self, pixels=60):
        self.page.mouse.move(20, 20)
        self.page.mouse.down()
        self.page.mouse.move(20 + pixels, 30, steps=2)
        self.page.mouse.up()
        return self.settled()

    def camera(self):
        """The eye and the point that it orbits."""
        camera = self.page.evaluate("window.camera")
        return np.array(camera["position"]), np.array(camera["look_at"])

    def count(self, wanted=lambda count: True):
        """The number of Gaussians shown, once it is as wanted: the text follows its frame."""

        def shown():
            found = COUNT.search(self.page.inner_text("body"))
            return found and wanted(count := int(found[1].replace(",", ""))) and [count]

        return until(shown)[0]

    def says(self, text):
        self.page.get_by_text(text).first.wait_for()

    def command(self):
        """The words of the command that Generate Command gives."""
        self.click("Generate Command")
        words = shlex.split(self.page.get_by_role("dialog").locator("pre").inner_text())
        self.close_dialogue()
        return words

    def close_dialogue(self, button="Close"):
        """By the keyboard, as a list that opens with the dialogue may cover the button."""
        dialogue = self.page.get_by_role("dialog")
        dialogue.get_by_role("button", name=button, exact=True).press("Enter")
        dialogue.wait_for(state="detached")

    def download(self, folder):
        with self.page.expect_download() as saved:
            self.click("Download")
        path = folder / saved.value.suggested_filename
        saved.value.save_as(path)
        return path

    def settled(self, wanted=None):
        """Waits for a new frame of full quality, with the camera at rest."""

        def arrived():
            self.page.wait_for_function(STILL, polling=40)
            jpeg = Image.open(io.BytesIO(base64.b64decode(self.page.evaluate(TAKE_FRAME))))
            picture = np.asarray(jpeg) / 255
            full = jpeg.quantization[0][0] <= 8  # quality 75
            new = wanted(picture) if wanted else not np.array_equal(picture, self.picture)
            return full and new and [picture]

        [self.picture] = until(arrived)
        return self.picture

    def screenshot(self, name):
        """What the canvas shows, at the frame's size. The page is kept in $SCREENSHOTS, if set."""
        ticks = self.page.evaluate("window.drawing = true; window.ticks")
        self.page.wait_for_function(f"() => window.ticks > {ticks + 4}", polling=40)
        whole = Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")
        self.page.evaluate("window.drawing = false")
        if folder := os.environ.get("SCREENSHOTS"):
            whole.save(Path(folder, f"{name}-{whole.width}.png"))
        x, y, width, height = self.page.locator("canvas[data-engine]").bounding_box().values()
        assert abs(width / height * self.picture.shape[0] / self.picture.shape[1] - 1) < 0.02
        shown = whole.resize(self.picture.shape[1::-1], box=(x, y, x + width, y + height))
        return np.asarray(shown) / 255
