"""nerfstudio's viewer, as our methods serve it.

The stock one answers any web page, opens on the origin, and draws on threads that one error ends
and that nothing joins. Neither ns-train nor ns-viewer lets a method choose another, so for our
models `Viewer(...)` itself is made to give the subclass here. Other methods get the stock one.
"""

from __future__ import annotations

import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import viser
from nerfstudio.model_components.renderers import background_color_override_context
from nerfstudio.utils.writer import GLOBAL_BUFFER
from nerfstudio.viewer import viewer as host
from nerfstudio.viewer.utils import get_camera
from nerfstudio.viewer_legacy.server.viewer_state import ViewerLegacyState
from viser import ClientHandle, GuiEvent

from aa_gaussians.captures.thumbnails import thumbnail
from aa_gaussians.export.box import Box
from aa_gaussians.export.source import Source
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.studio.cameras import to_cameras
from aa_gaussians.studio.compat import HostChanged
from aa_gaussians.studio.compat.control_tab import ControlTab, letterboxed
from aa_gaussians.studio.compat.render_tab import populate_render_tab
from aa_gaussians.upright import up_direction
from aa_gaussians.viewing.controls import Controls
from aa_gaussians.viewing.exporting import Download, box_as_written, show_command
from aa_gaussians.viewing.framing import box_around, first_view
from aa_gaussians.viewing.painters import QUICK_JPEG_QUALITY, Order, Painters, aspect_of
from aa_gaussians.viewing.pictures import count_in
from aa_gaussians.viewing.server import PrivateServer, icons_kept_open
from aa_gaussians.viewing.stage import Stage

_SECONDS_PER_STATUS = 0.5
_MOVING_SECONDS = 0.1
"""Training waits while the page has changed this recently, so that moving is smooth."""
_CLEAR_FRUSTUMS = 12
"""A training camera within this many of its own sizes of the eye would block the view."""
_SUITED_DISTANCES = (0.3, 5.0)
"""nerfstudio shows viser a scene at a fixed scale, which suits cameras this far from it."""
_FARTHEST = 1e3  # past the greatest depth that viser can send


def use_our_viewer_for(model_type: type) -> None:
    def is_ours(args: tuple, kwargs: dict[str, Any]) -> bool:
        pipeline = kwargs.get("pipeline", args[3] if len(args) > 3 else None)
        return isinstance(getattr(pipeline, "model", None), model_type)

    def new_viewer(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(
            GaussianViewer if cls is host.Viewer and is_ours(args, kwargs) else cls
        )

    def new_legacy_viewer(cls: type, *args: Any, **kwargs: Any) -> Any:
        if is_ours(args, kwargs):
            sys.exit("Error: viewer_legacy lets any web page see your photos. Use --vis viewer.")
        return object.__new__(cls)

    host.Viewer.__new__ = staticmethod(new_viewer)  # type: ignore[assignment]
    ViewerLegacyState.__new__ = staticmethod(new_legacy_viewer)  # type: ignore[assignment]


def _mend_button_groups(gui: Any) -> None:
    """viser 0.2.7 ignores a click on the option that it has as its value, at first the first."""
    add_group = gui.add_button_group

    def add_mended(*args: Any, **kwargs: Any) -> Any:
        group = add_group(*args, **kwargs)
        group._impl.is_button = True
        return group

    gui.add_button_group = add_mended


class GaussianViewer(host.Viewer):
    viser_server: PrivateServer
    control_panel: ControlTab
    trainer: Any
    pipeline: Any

    def __init__(self, config: Any, log_filename: Path, datapath: Path, *args: Any, **kwargs: Any):
        pipeline = kwargs.get("pipeline") or args[0]
        self._model = pipeline.model
        self._frustums_shown, self._box_fitted, self._status_at = True, False, 0.0
        self.camera_handles = {}

        def server(host: str, port: int) -> PrivateServer:
            made = PrivateServer(host, port, kwargs.get("share", False))
            _mend_button_groups(made.gui)
            return made

        parts: dict[str, Any] = {
            "viser": SimpleNamespace(**vars(viser) | {"ViserServer": server}),
            "ControlPanel": self._add_control_tab,
            "populate_render_tab": populate_render_tab,
            "populate_export_tab": self._add_export_tab,
            "SplatfactoModel": type(None),  # or each page is sent every mean, as hidden points
        }
        if not all(hasattr(host, name) for name in parts):
            raise HostChanged(f"its viewer is put together from {', '.join(parts)}")
        # Its Render tab and its elements read this too, as they need it.
        usual, distance = (
            host.VISER_NERFSTUDIO_SCALE_RATIO,
            pipeline.datamanager.capture.viewing_distance,
        )
        host.VISER_NERFSTUDIO_SCALE_RATIO *= float(np.clip(distance, *_SUITED_DISTANCES)) / distance
        with patch.multiple(host, **parts), icons_kept_open():
            try:
                super().__init__(config, log_filename, datapath, *args, **kwargs)
            except OSError as error:
                sys.exit(f"Error: {error}")
        if not isinstance(self.viser_server, PrivateServer):
            self.viser_server.stop()
            raise HostChanged("its viewer makes a viser.ViserServer")

        self.viser_server.set_theme()  # nerfstudio's title bar fetches its logo from the web
        self.viser_server.before_stop(self._say_goodbye)
        self.viser_server.before_stop(lambda: setattr(host, "VISER_NERFSTUDIO_SCALE_RATIO", usual))
        self._stage = Stage(self.viser_server.scene, np.zeros(3), host.VISER_NERFSTUDIO_SCALE_RATIO)
        shared = self.viser_server.shared_url
        self.viewer_info = [
            f"Viewer: {self.viser_server.url}" + (f" or {shared}" if shared else "")
        ]
        if self.trainer is None:
            self._hide_training_controls()
            self._stop_on_interrupt()

    # What the trainer and ns-viewer call.

    def init_scene(self, train_dataset: Any, train_state: Any, eval_dataset: Any = None) -> None:
        self._cameras = to_cameras(train_dataset.cameras)
        self._up = up_direction(self._cameras).numpy()
        self.control_panel.background_color = tuple(
            round(255 * value) for value in self._model.eval_background().tolist()
        )
        self._painters.start()  # before the photos are read, which takes a while
        if self.trainer is None:
            print(*self.viewer_info, "(Ctrl-C stops)", flush=True)
            data = self.pipeline.datamanager  # ns-viewer would decode every photo whole
            photos = data.capture.train
            train_dataset = data.dataset_of(photos, lambda index: thumbnail(photos[index]))
        super().init_scene(train_dataset, train_state, eval_dataset)
        self._painters.refresh()

    def update_scene(self, step: int, num_rays_per_batch: int | None = None) -> None:
        """Show the scene after the step of that index, if the viewer's share of the time allows."""
        self.step, painters = step, self._painters
        if self.trainer is None:
            self.update_camera_poses()
            self._show_status()
        if self.trainer is None or not painters.watched:
            return
        pausing = self.trainer.training_state == "paused"
        if pausing or time.monotonic() > self._status_at + _SECONDS_PER_STATUS:
            self._show_status()
        time.sleep(1e-4)  # locks are not fair: without a gap, a waiting frame never gets its turn
        while time.monotonic() < painters.changed_at + _MOVING_SECONDS:
            if self.trainer.stop_training:
                return
            time.sleep(0.02)
        share = self.control_panel.train_util
        idle = time.monotonic() - painters.painted_at
        if pausing or idle * (1 - share) > painters.full_seconds * share:
            painters.refresh()
            self.update_camera_poses()

    def training_complete(self) -> None:
        self._hide_training_controls()
        self._show_status()
        self._painters.refresh()

    # What the painters call.

    def open_view(self, client: ClientHandle) -> None:
        with self._between_steps():
            view = first_view(self._model.scene(), self._up, self._cameras)
        self._stage.place(client, view)
        self._show_status()

    def full_order(self, client: ClientHandle) -> Order:
        preview = self.render_tab_state
        aspect = preview.preview_aspect if preview.preview_render else aspect_of(client)
        return Order.filling(aspect, self.control_panel.max_res, self._controls.display())

    def paint(self, client: ClientHandle, order: Order) -> int:
        panel, model = self.control_panel, self._model
        self._stage.fit_window(client)
        camera = get_camera(self.get_camera_state(client), order.height, order.width)
        with self._between_steps(), model.displaying(order.display), torch.no_grad():
            box, crop = self._crop_box(), None
            background: AbstractContextManager[None] = nullcontext()
            if box is not None:
                crop = panel.crop_obb
                background = background_color_override_context(torch.tensor(self._background()))
            with background:
                outputs = model.get_outputs_for_camera(camera.to(model.device), obb_box=crop)
            # An output may be drawn as it is read, and training must not resume before that.
            pixels, count = panel.pixels_of(outputs), count_in(model.scene(), box)
        order.display.draw_divider(pixels)

        # The page draws in 3D through a pinhole, so that fits no other projection.
        in_3d = order.display.projection == "pinhole"
        self._stage.outline(box if in_3d else None)
        self._show_frustums(in_3d)
        depth = None
        if self.render_tab_state.preview_render:
            pixels = letterboxed(pixels, aspect_of(client))
        elif panel.layer_depth:
            # A depth image is slow to encode, and needs little detail.
            some = (slice(None, None, 1 + max(order.width, order.height) // 300),) * 2
            depth = outputs["depth"][some] * self._stage.scale
            depth = depth.where(outputs["accumulation"][some] > 0.5, _FARTHEST).cpu().numpy()
        quality = QUICK_JPEG_QUALITY if order.quick else self.config.jpeg_quality
        client.scene.set_background_image(
            pixels, self.config.image_format, jpeg_quality=quality, depth=depth
        )
        return count

    # What the stock viewer calls.

    def handle_new_client(self, client: ClientHandle) -> None:
        """The painters see to that."""

    def handle_disconnect(self, client: ClientHandle) -> None:
        """And to this."""

    def set_camera_visibility(self, visible: bool) -> None:
        self._frustums_shown = visible
        self._painters.refresh()

    def _trigger_rerender(self) -> None:
        self._painters.redraw()

    def _add_control_tab(self, server: PrivateServer, *args: Any, **kwargs: Any) -> ControlTab:
        """Our controls come first, so that they are in sight."""
        self._painters = Painters(server, self)
        self._controls = Controls(server.gui, self._model.configured_look(), self._painters.redraw)
        return ControlTab(server, *args, **kwargs)

    def _add_export_tab(self, server: PrivateServer, _: Any, config_path: Path, __: Any) -> None:
        download = Download(server.gui, self.datapath.absolute().name, self._shown)
        folder = server.gui.add_text("Output Directory", "exports/splat/")

        @server.gui.add_button("Generate Command", icon=viser.Icon.TERMINAL_2).on_click
        def _generate(event: GuiEvent) -> None:
            assert event.client is not None
            source, box = self._shown()
            box = box_as_written(box, source)
            output = Path(folder.value, download.name).expanduser().absolute()
            words: list[str | Path] = [
                "aa-gaussians",
                "export",
                config_path.parent.absolute(),
                output,
            ]
            words += box.flags() if box else ()
            lead = "To export the run's last checkpoint, run:"
            show_command(event.client, "Splat Export", lead, words)

    def _between_steps(self) -> Any:
        return self.train_lock or nullcontext()

    def _crop_box(self) -> Box | None:
        """Call it between steps: the first time that it is on, it is put around the scene."""
        if self.control_panel.crop_viewport and not self._box_fitted:
            self._box_fitted = True
            self.control_panel.set_box(box_around(self._model.scene(), self._up))
        return self.control_panel.box()

    def _background(self) -> Any:
        if self.control_panel.crop_viewport:
            return tuple(value / 255 for value in self.control_panel.background_color)
        return tuple(self._model.eval_background().tolist())

    def _shown(self) -> tuple[Source, Box | None]:
        with self._between_steps():
            scene = self._model.scene().map(lambda tensor: tensor.to("cpu", copy=True))
            box = self._crop_box()
        method, up = self._controls.display().look.method, tuple(self._up.tolist())
        scene = replace(scene, method=method, up=up, background=self._background())
        capture = self.pipeline.datamanager.capture
        to_dataset = Similarity.to_model(capture.transform, capture.scale).inverse()
        return Source(scene, self._cameras, to_dataset), box

    def _show_frustums(self, possible: bool) -> None:
        eyes = [client.camera.position for client in self.viser_server.get_clients().values()]
        reach = _CLEAR_FRUSTUMS * self.config.camera_frustum_scale
        for handle in list(self.camera_handles.values()):
            clear = all(np.linalg.norm(handle.position - eye) > reach for eye in eyes)
            if handle.visible != (visible := possible and self._frustums_shown and clear):
                handle.visible = visible

    def _show_status(self, ending: bool = False) -> None:
        self._status_at = time.monotonic()
        done = self.trainer.loop.fitter.steps_done if self.trainer else self.step + 1
        total = GLOBAL_BUFFER.get("max_iter", 0)
        state = ""
        if done >= total > 0:
            state = "  \nTraining finished"
        elif ending or self.trainer is None:
            state = "  \nTraining was stopped"
        if ending:
            state += ", and this viewer has closed"
        self.stats_markdown.content = f"Step: {done:,} of {total:,}{state}"

    def _say_goodbye(self) -> None:
        self._hide_training_controls()
        self._show_status(ending=True)

    def _hide_training_controls(self) -> None:
        self.pause_train.visible = self.resume_train.visible = False
        self.control_panel.hide_training_pace()

    def _stop_on_interrupt(self) -> None:
        """ns-viewer sleeps in a bare loop, so Ctrl-C reaches the top as an exception."""
        previous = sys.excepthook

        def hook(kind: type, error: Any, trace: TracebackType | None) -> None:
            self.viser_server.stop()
            if kind is KeyboardInterrupt:
                sys.exit(0)
            previous(kind, error, trace)

        sys.excepthook = hook
