"""The controls that both viewers share, and the pace at which they draw."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from aa_gaussians.camera import Camera, Projection
from aa_gaussians.method import Method, MethodName
from aa_gaussians.viewing.frames import Look, Settings

if TYPE_CHECKING:
    from viser import GuiApi


class Controls:
    """Adds its inputs to a viser panel, and calls `changed` when one of them changes."""

    def __init__(self, gui: GuiApi, start: Look, changed: Callable[[], None]) -> None:
        self._status = gui.add_markdown("")
        self._left = _LookInputs(gui, "", start, start.method)
        self._zoom_out = gui.add_slider(
            "Zoom out", 1, 16, 1, 1, hint="Draw this many times smaller and enlarge the pixels"
        )
        self._projection = gui.add_dropdown("Projection", get_args(Projection))
        self._compare = gui.add_checkbox("Compare", False, hint="Show two settings side by side")
        self._split = gui.add_slider("Divider", 0.0, 1.0, 0.01, 0.5)
        baseline = Look(Method("mip" if start.method.name == "classic" else "classic"))
        self._right = _LookInputs(gui, " (right)", baseline, start.method)
        compared = [self._split, *self._right.handles]

        def update(_: Any = None) -> None:
            for handle in compared:
                handle.visible = self._compare.value
            changed()

        for handle in compared:
            handle.visible = False
        for handle in [*self._left.handles, self._zoom_out, self._projection, self._compare]:
            handle.on_update(update)
        for handle in compared:
            handle.on_update(update)

    def settings(self) -> Settings:
        return Settings(
            look=self._left.look(),
            right=self._right.look() if self._compare.value else None,
            split=self._split.value,
            zoom_out=min(max(int(self._zoom_out.value), 1), 16),
            projection=self._projection.value,
        )

    def report(self, count: int, camera: Camera, seconds: float) -> None:
        """Show the Gaussian count and the last frame's time."""
        self._status.content = (
            f"{count:,} Gaussians  \n{1000 * seconds:.0f} ms for {camera.width} x {camera.height}"
        )


class _LookInputs:
    def __init__(self, gui: GuiApi, suffix: str, start: Look, trained: Method) -> None:
        self._trained = trained
        self._method = gui.add_dropdown(f"Method{suffix}", get_args(MethodName), start.method.name)
        self._filter_3d = gui.add_checkbox(
            f"3D filter{suffix}",
            start.method.filter_3d,
            hint="classic has none, and one that is baked into a file stays on",
        )
        self._subpixels = gui.add_dropdown(
            f"Sub-pixels{suffix}",
            list(dict.fromkeys(["auto", "1", "2", "4", str(start.subpixels)])),
            str(start.subpixels),
            hint="Samples along each side of a pixel, once the camera is still",
        )
        self.handles: list[Any] = [self._method, self._filter_3d, self._subpixels]

    def look(self) -> Look:
        name, subpixels = self._method.value, self._subpixels.value
        method = self._trained if name == self._trained.name else Method(name)
        return Look(
            replace(method, filter_3d=self._filter_3d.value),
            "auto" if subpixels == "auto" else int(subpixels),
        )


class Pace:
    """How long a frame may take while the camera moves.

    Part of a frame's time is per Gaussian, so shrinking it to meet a fixed frame rate can end in
    a smudge that is no quicker. The budget therefore stays above the time of a thumbnail.
    """

    _SHORTEST = 1 / 25
    _THUMBNAIL = 160 * 120

    def __init__(self) -> None:
        self.seconds = self._SHORTEST
        self.pixels = self._THUMBNAIL
        """How many pixels fit in that time."""

    def record(self, camera: Camera, seconds: float) -> None:
        """Learn from a frame drawn without sub-pixels."""
        pixels = camera.width * camera.height
        wanted = 2 * seconds if pixels <= self._THUMBNAIL else 0.95 * self.seconds
        self.seconds = max(self._SHORTEST, wanted)
        self.pixels = max(self._THUMBNAIL // 2, int(pixels * min(2, self.seconds / seconds)))
