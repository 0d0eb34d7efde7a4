"""What a model shows in nerfstudio's viewer and in `ns-render`."""

from __future__ import annotations

import sys
import threading
import time
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.model_components import renderers
from nerfstudio.viewer.render_state_machine import RenderStateMachine
from nerfstudio.viewer.viewer_elements import ViewerElement
from torch import Tensor
from viser import ViserServer

from aa_gaussians.method import Method
from aa_gaussians.studio.cameras import lens_rays, to_camera
from aa_gaussians.studio.export import ExportableModel
from aa_gaussians.viewing.controls import Controls, Pace
from aa_gaussians.viewing.frames import Frame, Look, Settings, inside_box, showing
from aa_gaussians.viewing.lenses import Subpixels


class ViewableModel(ExportableModel):
    """Draws `scene` through any nerfstudio camera. The viewer's controls affect only the viewer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.crop_box: OrientedBox | None = None
        self.panel = _Panel(self._configured_look)

    def eval_background(self) -> Tensor:
        """The colour behind the scene, [3]."""
        raise NotImplementedError

    def eval_subpixels(self) -> Subpixels:
        raise NotImplementedError

    def get_outputs(self, camera: Any) -> Any:
        return self.get_outputs_for_camera(camera, self.crop_box)

    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> Any:
        """rgb [H, W, 3], and depth, accumulation and sampling_rate [H, W, 1]."""
        thread = threading.current_thread()
        if isinstance(thread, RenderStateMachine):
            # The viewer interrupts by raising from a trace function, at any line. A frame is
            # short, and one that always runs to its end cannot leave anything half done.
            sys.settrace(None)
            outputs = self._viewer_outputs(camera, obb_box, thread)
            thread.interrupt_render_flag = False
            return outputs
        if not isinstance(camera, Cameras):
            raise TypeError(
                "Gaussians are drawn through cameras, not ray bundles, "
                "so --render-nearest-camera and the mesh and point-cloud exports do not apply"
            )
        return self._outputs(camera, obb_box, Settings(self._configured_look()))

    def get_rgba_image(self, outputs: Any, output_name: str = "rgb") -> Tensor:
        """The image with its background taken out again, and straight alpha."""
        alpha = outputs["accumulation"]
        own = outputs[output_name] - (1 - alpha) * self._shown_background().to(alpha)
        return torch.cat([(own / alpha.clamp_min(1e-6)).clamp(0, 1), alpha], dim=-1)

    def _configured_look(self) -> Look:
        return Look(self.scene().method or Method(), self.eval_subpixels())

    def _shown_background(self) -> Tensor:
        override = renderers.BACKGROUND_COLOR_OVERRIDE  # set while a crop box is in use
        return self.eval_background() if override is None else override

    @torch.no_grad()
    def _outputs(self, camera: Cameras, box: OrientedBox | None, settings: Settings) -> _Outputs:
        scene = self.scene()
        count = len(scene)
        if box is not None:
            inside = inside_box(scene, box.R, box.T, box.S)
            scene, count = showing(scene, inside), int(inside.sum())
        frame = Frame(scene, to_camera(camera), settings, lens_rays(camera))
        return _Outputs(frame, self._shown_background(), count)

    def _viewer_outputs(
        self, camera: Cameras, box: OrientedBox | None, thread: RenderStateMachine
    ) -> dict[str, Tensor]:
        controls, pace, stock = self.panel.controls, self.panel.pace, thread.viewer.control_panel
        moving = thread.state == "low_move"
        start = time.perf_counter()
        settings = controls.settings()
        outputs = self._outputs(camera, box, settings.hurried() if moving else settings)
        # Training resumes when this returns, so whatever will be shown is drawn now.
        if "sampling_rate" not in (stock.output_render, stock.split and stock.split_output_render):
            outputs["sampling_rate"] = torch.zeros_like(outputs["depth"])
        shown = dict(outputs)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        seconds = time.perf_counter() - start
        controls.report(outputs.count, outputs.frame.camera, seconds)
        if moving:
            pace.record(outputs.frame.camera, seconds)
            thread.target_fps = 1 / pace.seconds  # type: ignore[assignment]
        return shown


class _Outputs(UserDict[str, Any]):
    """A model's outputs. The sampling rate costs a second frame, so it is drawn when it is read."""

    def __init__(self, frame: Frame, background: Tensor, count: int) -> None:
        image = frame.image(background)
        # As in splatfacto, empty pixels are far, or they would hide what the viewer draws in 3D.
        depth = image.depth.where(image.alpha > 0, image.depth.max())
        super().__init__(
            rgb=image.rgb.clamp(0, 1),
            depth=depth[..., None],
            accumulation=image.alpha[..., None],
            sampling_rate=None,
        )
        self.frame, self.count = frame, count

    def __getitem__(self, name: str) -> Tensor:
        if self.data[name] is None:
            self.data[name] = self.frame.sampling_rate()[..., None]
        return self.data[name]


class _Panel(ViewerElement):
    """The viewer finds this among the model's attributes and has it add our controls."""

    controls: Controls

    def __init__(self, start: Callable[[], Look]) -> None:
        super().__init__("Anti-aliasing")
        self._start = start
        self.pace = Pace()

    def install(self, viser_server: ViserServer) -> None:
        self._create_gui_handle(viser_server)

    def _create_gui_handle(self, viser_server: ViserServer) -> None:
        self.controls = Controls(viser_server.gui, self._start(), lambda: self.cb_hook(self))
