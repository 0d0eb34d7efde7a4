"""The controls that both viewers share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from aa_gaussians.camera import Projection
from aa_gaussians.method import TRAITS, Method
from aa_gaussians.viewing.pictures import Display, Look

if TYPE_CHECKING:
    from viser import GuiApi


class Controls:
    """Adds its inputs to a viser panel, and calls `changed` when one of them changes.

    If the scene's method is `guessed`, choosing one also sets the 3D filter as its authors do.
    """

    def __init__(
        self, gui: GuiApi, start: Look, changed: Callable[[], None], guessed: bool = False
    ) -> None:
        self._left = _LookInputs(gui, "", start, start.method, guessed)
        self._zoom_out = gui.add_slider(
            "Zoom out", 1, 16, 1, 1, hint="Draw this many times smaller and enlarge the pixels"
        )
        self._projection = gui.add_dropdown("Projection", get_args(Projection))
        self._compare = gui.add_checkbox("Compare", False, hint="Show two settings side by side")
        self._split = gui.add_slider("Divider", 0.0, 1.0, 0.01, 0.5)
        baseline = Look(Method("classic" if start.method.traits.antialiased else "mip"))
        self._right = _LookInputs(gui, " (right)", baseline, start.method, guessed)
        compared = [self._split, *self._right.handles]

        def update(_: Any = None) -> None:
            for handle in compared:
                handle.visible = self._compare.value
            changed()

        for handle in compared:
            handle.visible = False
        always = [*self._left.handles, self._zoom_out, self._projection, self._compare]
        for handle in always + compared:
            handle.on_update(update)

    def display(self) -> Display:
        return Display(
            look=self._left.look(),
            right=self._right.look() if self._compare.value else None,
            split=self._split.value,
            zoom_out=min(max(int(self._zoom_out.value), 1), 16),
            projection=self._projection.value,
        )


class _LookInputs:
    def __init__(
        self, gui: GuiApi, suffix: str, start: Look, trained: Method, guessed: bool
    ) -> None:
        self._trained = trained
        self._method = gui.add_dropdown(
            f"Method{suffix}", list(TRAITS), initial_value=start.method.name
        )
        self._filter_3d = gui.add_checkbox(
            f"3D filter{suffix}",
            start.method.filter_3d,
            hint="classic has none, and one that is baked into a file stays on",
        )
        self._subpixels = gui.add_dropdown(
            f"Sub-pixels{suffix}",
            list(dict.fromkeys(["auto", "1", "2", "4", str(start.subpixels)])),
            initial_value=str(start.subpixels),
            hint="Samples along each side of a pixel, once the camera is still",
        )
        self.handles: list[Any] = [self._method, self._filter_3d, self._subpixels]
        if guessed:
            self._method.on_update(self._filter_as_published)

    def _filter_as_published(self, _: object) -> None:
        self._filter_3d.value = TRAITS[self._method.value].published_filter_3d

    def look(self) -> Look:
        name, subpixels = self._method.value, self._subpixels.value
        method = self._trained if name == self._trained.name else Method(name)
        return Look(
            replace(method, filter_3d=self._filter_3d.value),
            "auto" if subpixels == "auto" else int(subpixels),
        )
