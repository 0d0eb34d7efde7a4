"""Screenshots of a file in Spark and PlayCanvas."""

import io
import math
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

HERE = Path(__file__).resolve().parent
_PATIENCE_MS = 300_000  # software WebGL on a busy machine
_STALLED = f"new Promise((_, fail) => setTimeout(fail, {_PATIENCE_MS}, 'no frame was drawn'))"


def screenshot(page, renderer, file, camera, options=None):
    """The file seen through a square, centred camera."""
    return screenshots(page, renderer, [(file, camera)], options)[0]


def screenshots(page, renderer, shots, options=None):
    """An image for each pair of a file and a camera, from one running viewer.

    The cameras are all of one size. Requests are answered without a server.
    """

    def answer(route):
        first, _, rest = unquote(urlsplit(route.request.url).path[1:]).partition("/")
        route.fulfill(
            path=folders[int(first)] / rest if first.isdigit() else HERE.parent / first / rest
        )

    folders, size, images = [file.parent for file, _ in shots], shots[0][1].width, []
    page.set_default_timeout(_PATIENCE_MS)
    page.route("http://127.0.0.1/**", answer)
    page.goto("http://127.0.0.1/viewing/renderers.html")
    start = f"async how => {{ window.show = await {renderer}(how); }}"
    page.evaluate(start, {"size": size, "options": options})
    for file, camera in shots:
        to_world = camera.viewmat[:3, :3].T * torch.tensor([1, -1, -1])
        view = {
            "url": f"/{folders.index(file.parent)}/{file.name}",
            "fov": math.degrees(2 * math.atan(camera.height / 2 / camera.K[1, 1])),
            "position": camera.position.tolist(),
            "xyzw": Rotation.from_matrix(to_world.numpy()).as_quat().tolist(),
        }
        page.evaluate(f"view => Promise.race([show(view), {_STALLED}])", view)
        png = page.screenshot(clip={"x": 0, "y": 0, "width": size, "height": size})
        images.append(torch.from_numpy(np.array(Image.open(io.BytesIO(png)).convert("RGB"))) / 255)
    page.unroute("http://127.0.0.1/**")
    return images
