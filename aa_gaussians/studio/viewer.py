"""What a model shows in nerfstudio's viewer and in `ns-render`."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.model_components import renderers
from torch import Tensor

from aa_gaussians.export.box import Box
from aa_gaussians.method import Method
from aa_gaussians.studio.cameras import lens_rays, to_camera
from aa_gaussians.studio.compat.viewer import use_our_viewer_for
from aa_gaussians.studio.export import ExportableModel
from aa_gaussians.viewing.lenses import Subpixels
from aa_gaussians.viewing.pictures import Display, Look, Picture, cropped

_DISPLAY: ContextVar[Display | None] = ContextVar("display", default=None)


class ViewableModel(ExportableModel):
    """Draws `scene` through any nerfstudio camera. The viewer's controls affect only the viewer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.crop_box: OrientedBox | None = None
        use_our_viewer_for(ViewableModel)

    def eval_background(self) -> Tensor:
        """The colour behind the scene, [3]."""
        raise NotImplementedError

    def eval_subpixels(self) -> Subpixels:
        raise NotImplementedError

    def get_outputs(self, camera: Any) -> Any:
        return self.get_outputs_for_camera(camera, self.crop_box)

    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> Any:
        """rgb [H, W, 3], and depth, accumulation and sampling_rate [H, W, 1]."""
        if not isinstance(camera, Cameras):
            raise TypeError(
                "Gaussians are drawn through cameras, not ray bundles, "
                "so --render-nearest-camera and the mesh and point-cloud exports do not apply"
            )
        box = None if obb_box is None else Box(obb_box.T, obb_box.S, obb_box.R)
        display = _DISPLAY.get() or Display(self.configured_look())
        with torch.no_grad():
            scene = cropped(self.scene(), box)
            picture = Picture(scene, to_camera(camera), display, lens_rays(camera))
            return _Outputs(picture, self._shown_background())

    @contextmanager
    def displaying(self, display: Display) -> Iterator[None]:
        """Draw as the viewer's controls say, on this thread alone."""
        token = _DISPLAY.set(display)
        try:
            yield
        finally:
            _DISPLAY.reset(token)

    def get_rgba_image(self, outputs: Any, output_name: str = "rgb") -> Tensor:
        """The image with its background taken out again, and straight alpha."""
        alpha = outputs["accumulation"]
        own = outputs[output_name] - (1 - alpha) * self._shown_background().to(alpha)
        return torch.cat([(own / alpha.clamp_min(1e-6)).clamp(0, 1), alpha], dim=-1)

    def configured_look(self) -> Look:
        return Look(self.scene().method or Method(), self.eval_subpixels())

    def _shown_background(self) -> Tensor:
        override = renderers.BACKGROUND_COLOR_OVERRIDE  # set while a crop box is in use
        return self.eval_background() if override is None else override


class _Outputs(UserDict[str, Any]):
    """A model's outputs. The sampling rate costs a second frame, so it is drawn when it is read."""

    def __init__(self, picture: Picture, background: Tensor) -> None:
        image = picture.image(background)
        # As in splatfacto, empty pixels are as far as the farthest.
        depth = image.depth.where(image.alpha > 0, image.depth.max())
        super().__init__(
            rgb=image.rgb.clamp(0, 1),
            depth=depth[..., None],
            accumulation=image.alpha[..., None],
            sampling_rate=None,
        )
        self._picture = picture

    def __getitem__(self, name: str) -> Tensor:
        if self.data[name] is None:
            self.data[name] = self._picture.sampling_rate()[..., None]
        return self.data[name]
