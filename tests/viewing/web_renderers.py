"""Screenshots of a file in Spark and PlayCanvas."""

import io
import math
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

HERE = Path(__file__).resolve().parent


def screenshot(page, renderer, file, camera, options=None):
    """The file seen through a square, centred camera. Requests are answered without a server."""

    def answer(route):
        path = urlsplit(route.request.url).path[1:]
        route.fulfill(path=file if path == file.name else HERE.parent / path)

    page.route("http://127.0.0.1/**", answer)
    page.goto("http://127.0.0.1/viewing/renderers.html")
    to_world = camera.viewmat[:3, :3].T * torch.tensor([1, -1, -1])
    view = {
        "url": f"/{file.name}",
        "options": options,
        "size": camera.width,
        "fov": math.degrees(2 * math.atan(camera.height / 2 / camera.K[1, 1])),
        "position": camera.position.tolist(),
        "xyzw": Rotation.from_matrix(to_world.numpy()).as_quat().tolist(),
    }
    stalled = "new Promise((_, fail) => setTimeout(fail, 120000, 'no frame was drawn'))"
    page.evaluate(f"view => Promise.race([{renderer}(view), {stalled}])", view)
    png = page.screenshot(clip={"x": 0, "y": 0, "width": camera.width, "height": camera.height})
    page.unroute("http://127.0.0.1/**")
    return torch.from_numpy(np.array(Image.open(io.BytesIO(png)).convert("RGB"))) / 255
