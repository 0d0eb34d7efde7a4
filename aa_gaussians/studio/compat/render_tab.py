"""nerfstudio's Render tab, mended so that the command that it gives runs.

Its command is not quoted, a path of two keyframes fails (splines 0.3.0 under numpy 2), so does any
path once Show spline is off, and it must write into the dataset. All of that is in one function's
closures, so this takes hold of the inputs as that function makes them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import splines.quaternion
from nerfstudio.viewer import render_panel
from splines.quaternion import KochanekBartels
from viser import GuiEvent

from aa_gaussians.studio.compat import HostChanged
from aa_gaussians.viewing.exporting import show_command, show_message
from aa_gaussians.viewing.server import PrivateServer


def populate_render_tab(
    server: PrivateServer, config_path: Path, datapath: Path, control_panel: Any
) -> render_panel.RenderTabState:
    folder = datapath if os.access(datapath, os.W_OK) else config_path.parent
    made: dict[str, Any] = {}

    def keeping(make: Callable[..., Any]) -> Callable[..., Any]:
        def kept(first: Any, *args: Any, **kwargs: Any) -> Any:
            """An input is kept by its label, and the path by the word."""
            made[first if isinstance(first, str) else "path"] = it = make(first, *args, **kwargs)
            return it

        return kept

    gui = server.gui
    with (
        patch.multiple(gui, add_button=keeping(gui.add_button), add_text=keeping(gui.add_text)),
        patch.object(render_panel, "CameraPath", keeping(_CameraPath)),
    ):
        state = render_panel.populate_render_tab(server, config_path, folder, control_panel)
    try:
        path, name, play = made["path"], made["Render name"], made["Play"]
        write_path = made["Generate Command"]._impl.update_cb.pop()
    except (KeyError, IndexError, AttributeError) as error:
        raise HostChanged("the Render tab has a name, a Play and a Generate Command") from error

    @made["Generate Command"].on_click
    def _(event: GuiEvent) -> None:
        assert event.client is not None
        title, stem = "Render Command", name.value
        if path.compute_duration() * path.framerate < 1:
            return show_message(event.client, title, "Add two keyframes or more first.")
        if not stem or Path(stem).name != stem:
            return show_message(event.client, title, "The render's name must be a file's name.")
        write_path(MagicMock())  # whose dialogue goes nowhere
        file = (folder / "camera_paths" / f"{stem}.json").absolute()
        words: list[str | Path] = [
            "ns-render",
            "camera-path",
            "--load-config",
            config_path.absolute(),
        ]
        words += ["--camera-path-filename", file]
        words += ["--output-path", Path("renders", datapath.absolute().name, f"{stem}.mp4")]
        show_command(event.client, title, "To render the path, run:", words)

    server.before_stop(lambda: setattr(play, "visible", True))  # which ends the playback's thread
    return state


class _CameraPath(render_panel.CameraPath):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._updating = threading.Lock()  # one new keyframe sets off two updates at once

    def update_spline(self) -> None:
        with self._updating, patch.object(splines.quaternion, "KochanekBartels", _rotation_spline):
            shown, self.show_spline = self.show_spline, True  # or the splines are not computed
            try:
                super().update_spline()
            finally:
                self.show_spline = shown
            for node in self._spline_nodes:
                node.visible = shown


def _rotation_spline(rotations: list[Any], tcb: Any, endconditions: str) -> Any:
    """The same curve, by the paths of splines 0.3.0 that numpy 2 has not broken or deprecated."""
    if endconditions == "closed":
        around = [rotations[-1], *rotations, *rotations[:2]]
        return KochanekBartels(around, range(-1, len(around) - 1), tcb=tcb)
    if len(rotations) == 2:
        return splines.quaternion.PiecewiseSlerp(rotations)
    return KochanekBartels(rotations, tcb=tcb)
