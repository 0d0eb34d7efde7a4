"""Getting what a viewer shows out of it: as a download, or as a command to run."""

from __future__ import annotations

import inspect
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from viser import ClientHandle, GuiApi, GuiEvent

from aa_gaussians.export.box import Box
from aa_gaussians.export.options import Options
from aa_gaussians.export.pipeline import export
from aa_gaussians.export.source import Source
from aa_gaussians.formats import FORMATS
from aa_gaussians.viewing.page import verbatim

_SUFFIXES = [ending for ending in FORMATS if ending.startswith(".")]  # the others are folders
_AT_ONCE: dict[str, Any] = {  # viser 1.0 would show a link to click, and 0.2.7 has no such option
    name: True
    for name in inspect.signature(ClientHandle.send_file_download).parameters
    if name == "save_immediately"
}


class Download:
    """A format and a button. The browser saves the file, so a page can overwrite nothing here."""

    def __init__(
        self, gui: GuiApi, stem: str, shown: Callable[[], tuple[Source, Box | None]]
    ) -> None:
        self._stem, self._shown = stem, shown
        self._format = gui.add_dropdown("Format", _SUFFIXES, initial_value=".ply")
        self._button = gui.add_button("Download", hint="The scene as it is shown, crop and all")
        self._outcome = gui.add_markdown("")
        self._button.on_click(self._send)

    @property
    def name(self) -> str:
        return self._stem + self._format.value

    def _send(self, event: GuiEvent) -> None:
        assert event.client is not None
        self._button.disabled, self._outcome.content = True, "Writing..."
        try:
            source, box = self._shown()
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, Path(self.name).name)
                written = export(source, path, Options(box=box_as_written(box, source)))
                content = path.read_bytes()
            event.client.send_file_download(path.name, content, **_AT_ONCE)
            self._outcome.content = f"Exported: {written.count:,}, in {len(content) / 1e6:.1f} MB"
        except (ValueError, OSError) as error:
            self._outcome.content = f"Nothing was exported:\n\n{verbatim(str(error))}"
        finally:
            self._button.disabled = False


def box_as_written(box: Box | None, source: Source) -> Box | None:
    """A viewer shows a run in the coordinates of training, and an export is in the dataset's."""
    if box is None:
        return None
    move = source.placement("dataset")[0]
    return Box(move.points(box.centre), move.scale * box.size, move.turn @ box.turn.double())


def show_command(client: ClientHandle, title: str, lead: str, words: Sequence[str | Path]) -> None:
    """Open a dialogue with a command that a POSIX shell runs, whatever is in its words."""
    # A "![" is always inside single quotes, where '' adds nothing, and `verbatim` would mark it.
    command = shlex.join(map(str, words)).replace("![", "!''[")
    show_message(client, title, f"{lead}\n\n{verbatim(command)}")


def show_message(client: ClientHandle, title: str, markdown: str) -> None:
    with client.gui.add_modal(title) as modal:
        client.gui.add_markdown(markdown)
        client.gui.add_button("Close").on_click(lambda _: modal.close())
