"""The threads that draw a viewer's frames, one for each open page, and the pace that they keep."""

from __future__ import annotations

import math
import threading
import time
import traceback
from dataclasses import dataclass, replace
from typing import Protocol

from viser import ClientHandle

from aa_gaussians.viewing.page import verbatim
from aa_gaussians.viewing.pictures import Display
from aa_gaussians.viewing.server import PrivateServer

QUICK_JPEG_QUALITY = 70
_STILL_SECONDS = 0.15
"""The full frame is drawn once nothing has changed for this long."""


@dataclass(frozen=True)
class Order:
    """The frame that a viewer is asked for."""

    width: int
    height: int
    display: Display
    quick: bool = False

    @staticmethod
    def filling(aspect: float, side: int, display: Display) -> Order:
        """The full frame of a window, with `side` pixels along its longer side."""
        side = min(max(int(side), 16), 3840)  # a slider's text box takes anything
        width, height = (max(1, round(side * min(1, each))) for each in (aspect, 1 / aspect))
        return Order(width, height, display)

    @property
    def pixels(self) -> float:
        """How many are really drawn."""
        return self.width * self.height / self.display.zoom_out**2


class Subject(Protocol):
    """What a viewer does for its painters. Each call comes on the thread of that client."""

    def open_view(self, client: ClientHandle) -> None:
        """Put the client's camera where it starts."""

    def full_order(self, client: ClientHandle) -> Order: ...

    def paint(self, client: ClientHandle, order: Order) -> int:
        """Draw and send a frame, and return the count of the Gaussians shown."""


class Painters:
    """Answers each change with a quick frame, and with a full one when the changes stop."""

    def __init__(self, server: PrivateServer, subject: Subject) -> None:
        self._server, self._subject = server, subject
        self._status = server.gui.add_markdown("")
        reset = server.gui.add_button("Reset view", hint="Go back to the first view")
        reset.on_click(lambda event: self.reopen(event.client_id))
        self._pages: dict[int, _Page] = {}
        self._open = True
        self._last_error = ""
        self.changed_at = self.painted_at = -math.inf
        self.full_seconds = 0.0
        """How long the last full frame took."""
        server.before_stop(self._stop)

    def start(self) -> None:
        """Serve the pages that are open, and those to come."""
        self._server.on_client_connect(self._connect)

    @property
    def watched(self) -> bool:
        return bool(self._pages)

    def redraw(self) -> None:
        """A control has changed."""
        for page in list(self._pages.values()):
            self._change(page)

    def refresh(self) -> None:
        """The scene has changed under a still camera, so no quick frame is needed."""
        self.painted_at = math.inf  # until it is done
        for page in list(self._pages.values()):
            page.finished = False

    def reopen(self, client_id: int | None = None) -> None:
        """Send one page, or all of them, back to the first view."""
        for key, page in list(self._pages.items()):
            if client_id in (None, key):
                page.placed = False
                self._change(page)

    def _change(self, page: _Page) -> None:
        self.changed_at = time.monotonic()
        page.changed.set()

    def _connect(self, client: ClientHandle) -> None:
        thread = threading.Thread(target=self._serve, args=(client,), daemon=True)
        page = _Page(thread, threading.Event(), Pace())
        client.camera.on_update(lambda _: self._change(page))
        page.changed.set()
        self._pages[client.client_id] = page
        thread.start()

    def _serve(self, client: ClientHandle) -> None:
        page = self._pages[client.client_id]
        while self._open and client.client_id in self._server.get_clients():
            if page.changed.wait(_STILL_SECONDS):
                page.changed.clear()
                page.finished = False
                self._paint(client, page, quick=True)
            elif not page.finished:
                page.finished = True
                self._paint(client, page, quick=False)
        self.painted_at = time.monotonic()
        del self._pages[client.client_id]

    def _paint(self, client: ClientHandle, page: _Page, quick: bool) -> None:
        try:
            if not page.placed:
                page.placed = True
                self._subject.open_view(client)
            start, order = time.monotonic(), self._subject.full_order(client)
            order = page.pace.hurried(order) if quick else order
            count = self._subject.paint(client, order)
            seconds = max(time.monotonic() - start, 1e-6)
            if quick:
                page.pace.record(order.pixels, seconds)
            else:
                self.full_seconds = seconds
            size = f"{order.width} x {order.height}"
            self._status.content = f"{count:,} Gaussians  \n{1000 * seconds:.0f} ms for {size}"
        except Exception as error:  # the next frame may well be fine, as after a lack of memory
            self._status.content = f"This view cannot be drawn:\n\n{verbatim(str(error))}"
            if repr(error) != self._last_error:
                self._last_error = repr(error)
                traceback.print_exc()
        self.painted_at = time.monotonic()

    def _stop(self) -> None:
        """A thread that is still drawing when Python exits aborts the process."""
        self._open = False
        for page in list(self._pages.values()):
            if page.thread.is_alive():
                page.thread.join()


@dataclass
class _Page:
    thread: threading.Thread
    changed: threading.Event
    pace: Pace
    placed: bool = False
    finished: bool = False


class Pace:
    """How large a frame may be while the camera moves.

    Part of a frame's time is per Gaussian, so shrinking it to meet a fixed frame rate can end in
    a smudge that is no quicker. The budget therefore stays above the time of a thumbnail.
    """

    _SHORTEST = 1 / 25
    _THUMBNAIL = 160 * 120

    def __init__(self) -> None:
        self._seconds = self._SHORTEST
        self._pixels = float(self._THUMBNAIL)

    def hurried(self, order: Order) -> Order:
        """The frame without sub-pixels, and small enough for the budget."""
        display = order.display.hurried()
        if order.pixels <= self._pixels:
            return replace(order, display=display, quick=True)
        factor = math.sqrt(self._pixels / (order.width * order.height))
        width, height = (max(1, int(side * factor)) for side in (order.width, order.height))
        return Order(width, height, replace(display, zoom_out=1), quick=True)

    def record(self, pixels: float, seconds: float) -> None:
        """Learn from a hurried frame."""
        wanted = 2 * seconds if pixels <= self._THUMBNAIL else 0.95 * self._seconds
        self._seconds = max(self._SHORTEST, wanted)
        self._pixels = max(self._THUMBNAIL / 2, pixels * min(2, self._seconds / seconds))


def aspect_of(client: ClientHandle) -> float:
    """The width of a client's canvas over its height. A hidden one has none, and gives 1."""
    try:
        aspect = client.camera.aspect
    except ZeroDivisionError:
        return 1.0
    return aspect if 0 < aspect < math.inf else 1.0
