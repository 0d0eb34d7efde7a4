"""`aa-gaussians view`: a splat file in the browser, drawn here and sent as pictures."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import viser
from matplotlib import colormaps
from scipy.spatial.transform import Rotation
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.viewing.controls import Controls, Pace
from aa_gaussians.viewing.frames import Frame, Look, inside_box, showing

_AXES = {
    sign + name: np.eye(3)[i] * float(f"{sign}1") for i, name in enumerate("xyz") for sign in "+-"
}
_STILL_SECONDS = 0.15
"""The full frame is drawn once nothing has changed for this long."""
_VISER_RADIUS = 2.0
"""viser's camera moves at a fixed speed, so each scene is presented to it at this size."""


class FileViewer:
    """Serves one scene until `stop`. Without a known `up`, it is -y, as in COLMAP's frame."""

    def __init__(
        self, scene: Gaussians, up: np.ndarray | None, host: str = "127.0.0.1", port: int = 7007
    ) -> None:
        self._scene = scene
        means = scene.means[:: max(1, len(scene) // 100_000)].double().cpu().numpy()
        means = means if len(means) else np.zeros((1, 3))
        self._centre = np.median(means, axis=0)
        # A capture has stray Gaussians far away, which must not decide the first view.
        radius = np.quantile(np.linalg.norm(means - self._centre, axis=1), 0.8) or 1.0
        self._unit = radius / _VISER_RADIUS
        self._ups = _AXES if up is None else {"as recorded": up, **_AXES}
        self._stale: dict[int, threading.Event] = {}
        self._threads: list[threading.Thread] = []
        self._open = True

        self.server = viser.ViserServer(host=host, port=port, label="aa-gaussians", verbose=False)
        gui = self.server.gui
        gui.configure_theme(control_layout="collapsible", dark_mode=True, show_share_button=False)
        # A file without a marker is drawn as other viewers draw it.
        self._controls = Controls(
            gui, Look(scene.method or Method("classic"), "auto"), self._redraw
        )
        outputs = ["colour", "depth", "alpha"]
        outputs += ["sampling rate"] if scene.sampling_rates is not None else []
        self._output = gui.add_dropdown("Output", outputs)
        self._background = gui.add_rgb("Background", (255, 255, 255))
        self._max_side = gui.add_slider("Max size", 256, 3840, 64, 1280, hint="In pixels")
        self._up = gui.add_dropdown("Up", list(self._ups), "-y" if up is None else "as recorded")
        self._crop = gui.add_checkbox("Crop", False)
        step = 10.0 ** math.floor(math.log10(radius / 20))
        x, y, z = (self._centre / step).round() * step
        side = round(2 * radius / step) * step
        self._box = [
            gui.add_vector3("Crop centre", (x, y, z), step=step, visible=False),
            gui.add_vector3("Crop size", (side, side, side), step=step, visible=False),
            gui.add_vector3("Crop turn", (0, 0, 0), step=1.0, visible=False, hint="Degrees"),
        ]
        inputs: list[Any] = [self._output, self._background, self._max_side, self._crop, *self._box]
        for handle in inputs:
            handle.on_update(lambda _: self._redraw())
        self._up.on_update(lambda _: self._reset_cameras())
        self.server.on_client_connect(self._connect)

    def stop(self) -> None:
        self._open = False
        for thread in self._threads:
            thread.join()
        self.server.stop()

    def _redraw(self) -> None:
        for handle in self._box:
            handle.visible = self._crop.value
        for stale in list(self._stale.values()):
            stale.set()

    def _reset_cameras(self) -> None:
        for client in self.server.get_clients().values():
            self._reset_camera(client)
        self._redraw()

    def _reset_camera(self, client: viser.ClientHandle) -> None:
        up = self._ups[self._up.value]
        back = -np.eye(3)[1 if abs(up[2]) > 0.7 else 2]
        back -= up * (back @ up)
        with client.atomic():
            client.camera.position = _VISER_RADIUS * (2.7 * back / np.linalg.norm(back) + 1.1 * up)
            client.camera.look_at = np.zeros(3)
            client.camera.up_direction = up
            client.camera.fov = 1.0

    def _connect(self, client: viser.ClientHandle) -> None:
        stale = self._stale[client.client_id] = threading.Event()
        client.camera.on_update(lambda _: stale.set())
        self._reset_camera(client)
        stale.set()
        thread = threading.Thread(target=self._serve, args=(client, stale), daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _serve(self, client: viser.ClientHandle, stale: threading.Event) -> None:
        """Answer each change with a quick frame, and with a full one when the changes stop."""
        pace, finished = Pace(), True
        while self._open and client.client_id in self.server.get_clients():
            if stale.wait(_STILL_SECONDS):
                stale.clear()
                self._send(client, pace)
                finished = False
            elif not finished:
                self._send(client, None)
                finished = True
        del self._stale[client.client_id]

    def _send(self, client: viser.ClientHandle, pace: Pace | None) -> None:
        start = time.perf_counter()
        scene, count = self._scene, len(self._scene)
        if self._crop.value:
            centre, size, turn = (torch.tensor(handle.value) for handle in self._box)
            rotation = Rotation.from_euler("xyz", turn.numpy(), degrees=True).as_matrix()
            inside = inside_box(scene, torch.from_numpy(rotation), centre, size)
            scene, count = showing(scene, inside), int(inside.sum())
        camera, settings = self._camera(client.camera), self._controls.settings()
        if pace is not None:
            drawn = camera.width * camera.height / settings.zoom_out**2
            if drawn > pace.pixels:
                camera = camera.scaled(math.sqrt(pace.pixels / drawn) / settings.zoom_out)
                settings = replace(settings, zoom_out=1)
            settings = settings.hurried()
        picture = self._picture(Frame(scene, camera, settings))
        seconds = time.perf_counter() - start
        if pace is not None:
            pace.record(camera.scaled(1 / settings.zoom_out), seconds)
        client.scene.set_background_image(picture, "jpeg", 95 if pace is None else 70)
        self._controls.report(count, camera, seconds)

    def _camera(self, view: viser.CameraHandle) -> Camera:
        side = min(max(int(self._max_side.value), 16), 3840)
        aspect = view.aspect if 0 < view.aspect < math.inf else 1.0  # a hidden window has none
        width, height = (max(1, round(side * min(1, a))) for a in (aspect, 1 / aspect))
        to_camera = Rotation.from_quat(np.roll(view.wxyz, -1)).as_matrix().T
        eye = self._centre + self._unit * view.position
        viewmat = torch.eye(4)
        viewmat[:3] = torch.from_numpy(np.column_stack([to_camera, -to_camera @ eye]))
        focal = height / 2 / math.tan(view.fov / 2)
        K = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1.0]])
        return Camera(viewmat, K, width, height)

    def _picture(self, frame: Frame) -> np.ndarray:
        output = self._output.value
        if output == "sampling rate":
            return _coloured(frame.sampling_rate())
        image = frame.image([value / 255 for value in self._background.value])
        if output == "depth":
            solid = image.depth[image.alpha > 0.5][::7].cpu().numpy()
            near, far = np.quantile(solid, [0.01, 0.99]) if len(solid) else (0, 1)
            shades = (image.depth - near) / max(far - near, 1e-12)
            return (_coloured(shades) * image.alpha[..., None].cpu().numpy()).astype(np.uint8)
        values = image.rgb if output == "colour" else image.alpha[..., None].expand(-1, -1, 3)
        return (values * 255).add_(0.5).clamp_(0, 255).to(torch.uint8).cpu().numpy()


def _coloured(shades: Tensor) -> np.ndarray:
    return colormaps["turbo"](shades.clamp(0, 1).cpu().numpy(), bytes=True)[..., :3]
