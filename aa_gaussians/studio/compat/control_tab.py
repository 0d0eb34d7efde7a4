"""nerfstudio's Control tab, read as our viewer needs it. Its inputs are private attributes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from nerfstudio.utils.colormaps import apply_colormap
from nerfstudio.viewer.control_panel import ControlPanel
from scipy.spatial.transform import Rotation
from torch import Tensor
from viser import ViserServer

from aa_gaussians.export.box import Box
from aa_gaussians.studio.compat import HostChanged
from aa_gaussians.viewing.pictures import to_bytes

_INPUTS = ("_crop_center", "_crop_scale", "_crop_rot", "_train_speed", "_train_util")


class ControlTab(ControlPanel):
    def __init__(self, server: ViserServer, *args: Any, **kwargs: Any) -> None:
        add_dropdown = server.gui.add_dropdown
        with patch.multiple(
            server.gui,
            # Without a step, a colour map's Min and Max take whole numbers only.
            add_number=partial(server.gui.add_number, step=0.01),
            # viser 1.0 prints a warning for each initial value that is not given by name.
            add_dropdown=lambda label, options, first, **rest: add_dropdown(
                label, options, initial_value=first, **rest
            ),
        ):
            super().__init__(server, *args, **kwargs)
        if not all(hasattr(self, name) for name in _INPUTS):
            raise HostChanged(f"its control panel has the inputs {', '.join(_INPUTS)}")
        self._offered: list[str] = []
        self._channels = [0, 0]  # of the outputs that the two colour maps were listed for
        self.update_control_panel()

    def box(self) -> Box | None:
        if not self.crop_viewport:
            return None
        crop = self.crop_obb
        return Box(crop.T, crop.S, crop.R)

    def set_box(self, box: Box) -> None:
        self._crop_center.value = tuple(box.centre.tolist())
        self._crop_scale.value = tuple(box.size.tolist())
        self._crop_rot.value = Rotation.from_matrix(box.turn.numpy()).as_euler("xyz")

    def hide_training_pace(self) -> None:
        self._train_speed.set_hidden(True)
        self._train_util.set_hidden(True)

    def pixels_of(self, outputs: Mapping[str, Tensor]) -> np.ndarray:
        """The chosen output in its colour map, beside the second one if the screen is split."""
        if self._offered != list(outputs):
            self._offered = list(outputs)
            self.update_output_options(self._offered)
            self._split_output_render.value = "depth"
        first = self._listed(0, outputs[self.output_render], self.update_colormap_options)
        pixels = to_bytes(apply_colormap(first, self.colormap_options))
        if self.split:
            second = outputs[self.split_output_render]
            second = self._listed(1, second, self.update_split_colormap_options)
            width = pixels.shape[1]
            column = min(max(int(self.split_percentage * width), 0), width - 1)
            right = to_bytes(apply_colormap(second, self.split_colormap_options))
            pixels[:, column:] = right[:, column:]
            pixels[:, column] = 128
        return pixels

    def _listed(self, side: int, output: Tensor, list_colour_maps: Any) -> Tensor:
        if self._channels[side] != output.shape[-1]:
            self._channels[side] = output.shape[-1]
            list_colour_maps(output.shape[-1], output.dtype)
        return output


def letterboxed(pixels: np.ndarray, aspect: float) -> np.ndarray:
    """With black bars, so that a window of another shape does not stretch it."""
    height, width = pixels.shape[:2]
    above, beside = (
        max(0, int(gap / 2)) for gap in (width / aspect - height, height * aspect - width)
    )
    return np.pad(pixels, ((above, above), (beside, beside), (0, 0)))
