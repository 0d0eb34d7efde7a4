"""`aa-gaussians view`: a splat file or a run in the browser, drawn here and sent as pictures."""

from __future__ import annotations

import math
import threading
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from scipy.spatial.transform import Rotation
from torch import Tensor
from viser import ClientHandle

from aa_gaussians.camera import Camera
from aa_gaussians.export.box import Box
from aa_gaussians.export.source import Source
from aa_gaussians.gaussians import Triple
from aa_gaussians.native.backend import default_device, describe
from aa_gaussians.viewing.controls import Controls
from aa_gaussians.viewing.exporting import Download
from aa_gaussians.viewing.framing import box_around, first_view, guess_note, up_of
from aa_gaussians.viewing.painters import QUICK_JPEG_QUALITY, Order, Painters, aspect_of
from aa_gaussians.viewing.pictures import Look, Picture, count_in, cropped, to_bytes
from aa_gaussians.viewing.server import PrivateServer
from aa_gaussians.viewing.stage import Stage

_AXES = {
    sign + name: np.eye(3)[i] * float(f"{sign}1") for i, name in enumerate("xyz") for sign in "+-"
}
_STAGE_DISTANCE = 6.0


def serve(source: Source, name: str, host: str, port: int) -> None:
    """Run the viewer until Ctrl-C."""
    viewer = FileViewer(source, name, host, port)
    try:
        print(f"{len(source.scene):,} Gaussians on {describe(default_device())}")
        if viewer.guess:
            print(viewer.guess)
        print(f"Open {viewer.server.url} (Ctrl-C stops)", flush=True)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
    finally:
        viewer.stop()


class FileViewer:
    """Serves one scene until `stop`. A download's name starts with `name`."""

    def __init__(self, source: Source, name: str, host: str, port: int) -> None:
        scene, cameras = source.scene.for_viewing(default_device()), source.cameras
        self._source, self._scene = source, scene
        up, known = up_of(scene, cameras)
        self.guess = None if known else f"{guess_note(up)} The Up control changes it."
        self._ups = {"as recorded" if known else "guessed": up, **_AXES}
        self._view = first_view(scene, up, cameras)

        self.server = PrivateServer(host, port)
        gui = self.server.gui
        self._stage = Stage(
            self.server.scene, self._view.target, _STAGE_DISTANCE / self._view.distance
        )
        self._painters = Painters(self.server, self)
        self._controls = Controls(gui, Look.of(scene), self._painters.redraw, scene.method_guessed)
        outputs = ["colour", "depth", "alpha"]
        outputs += ["sampling rate"] if scene.sampling_rates is not None else []
        self._output = gui.add_dropdown("Output", outputs)
        red, green, blue = (round(255 * value) for value in scene.background or (0, 0, 0))
        self._background = gui.add_rgb("Background", (red, green, blue))
        self._max_side = gui.add_slider("Max size", 256, 3840, 64, 1280, hint="In pixels")
        self._up = gui.add_dropdown("Up", list(self._ups))
        self._crop = gui.add_checkbox("Crop", False)
        self._box = self._add_box_inputs(box_around(scene, up))
        Download(gui, f"{name}-export", self._shown)

        inputs: list[Any] = [self._output, self._background, self._max_side, self._crop, *self._box]
        for handle in inputs:
            handle.on_update(self._changed)
        self._up.on_update(lambda _: self._painters.reopen())
        self._painters.start()

    def stop(self) -> None:
        self.server.stop()

    def open_view(self, client: ClientHandle) -> None:
        up = self._ups[self._up.value]
        if self._view.up is not up:
            self._view = first_view(self._scene, up, self._source.cameras)
        self._stage.place(client, self._view)

    def full_order(self, client: ClientHandle) -> Order:
        return Order.filling(aspect_of(client), self._max_side.value, self._controls.display())

    def paint(self, client: ClientHandle, order: Order) -> int:
        self._stage.fit_window(client)
        box = self._crop_box()
        self._stage.outline(box if order.display.projection == "pinhole" else None)
        camera = self._camera(client, order.width, order.height)
        pixels = self._pixels(Picture(cropped(self._scene, box), camera, order.display))
        order.display.draw_divider(pixels)
        quality = QUICK_JPEG_QUALITY if order.quick else 95
        client.scene.set_background_image(pixels, "jpeg", jpeg_quality=quality)
        return count_in(self._scene, box)

    def _add_box_inputs(self, box: Box) -> list[Any]:
        step = 10.0 ** math.floor(math.log10(float(box.size.max()) / 100))
        degrees = Rotation.from_matrix(box.turn.numpy()).as_euler("xyz", degrees=True)
        rows = {
            "Crop centre": (box.centre.numpy(), step, None),
            "Crop size": (box.size.numpy(), step, None),
            "Crop turn": (degrees, 1.0, "Degrees about x, then y, then z"),
        }
        return [
            self.server.gui.add_vector3(
                label, (values / unit).round() * unit, step=unit, visible=False, hint=hint
            )
            for label, (values, unit, hint) in rows.items()
        ]

    def _changed(self, _: object) -> None:
        for handle in self._box:
            handle.visible = self._crop.value
        self._painters.redraw()

    def _crop_box(self) -> Box | None:
        if not self._crop.value:
            return None
        centre, size, degrees = (handle.value for handle in self._box)
        # On the way to typing 0.5, a side is 0.
        return Box.from_degrees(centre, [max(side, 1e-30) for side in size], degrees)

    def _colour(self) -> Triple:
        red, green, blue = (value / 255 for value in self._background.value)
        return red, green, blue

    def _shown(self) -> tuple[Source, Box | None]:
        method, up = self._controls.display().look.method, tuple(self._ups[self._up.value].tolist())
        scene = replace(self._source.scene.named(method), up=up, background=self._colour())
        return replace(self._source, scene=scene), self._crop_box()

    def _camera(self, client: ClientHandle, width: int, height: int) -> Camera:
        view = client.camera
        to_camera = Rotation.from_quat(np.roll(view.wxyz, -1)).as_matrix().T
        eye = self._stage.to_scene(view.position)
        viewmat = torch.eye(4)
        viewmat[:3] = torch.from_numpy(np.column_stack([to_camera, -to_camera @ eye]))
        focal = height / 2 / math.tan(view.fov / 2)
        K = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1.0]])
        return Camera(viewmat, K, width, height, near=self._view.near)

    def _pixels(self, picture: Picture) -> np.ndarray:
        output = self._output.value
        if output == "sampling rate":
            return _coloured(picture.sampling_rate())
        image = picture.image(self._colour())
        if output == "depth":
            inverse = -1 / image.depth.clamp_min(1e-12)  # or a sky would take the whole range
            solid = inverse[image.alpha > 0.5][::7].cpu().numpy()
            near, far = np.quantile(solid, [0.01, 0.99]) if len(solid) else (0, 1)
            shades = (inverse - near) / max(far - near, 1e-12)
            return (_coloured(shades) * image.alpha[..., None].cpu().numpy()).astype(np.uint8)
        return to_bytes(image.rgb if output == "colour" else image.alpha[..., None].repeat(1, 1, 3))


def _coloured(shades: Tensor) -> np.ndarray:
    return colormaps["turbo"](shades.clamp(0, 1).cpu().numpy(), bytes=True)[..., :3].copy()
