"""The viser server of both viewers, which answers only its own page.

viser has no hook for a request's headers, so this stands between it and the websockets library
while it starts. viser 0.2.7 uses that library's legacy server, and 1.0 its asyncio one.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import ipaddress
import logging
import socket
import tarfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from http import HTTPStatus
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import viser
from viser import _icons
from viser.infra import _infra
from websockets.datastructures import Headers
from websockets.http11 import Response

from aa_gaussians.viewing import page
from aa_gaussians.viewing.origins import Origins

_LAST_PORT = 65535
_PARTING_SECONDS = 0.3
"""viser sends in batches, and has no way to wait for the last one."""

_LOG = logging.getLogger(__name__)
# Browsers open connections ahead of need, and each unused one would print a traceback.
_LOG.addFilter(lambda record: record.msg != "opening handshake failed")


class PrivateServer(viser.ViserServer):
    """Listens on `port` or the first free one after it. Only `share` permits a public tunnel."""

    def __init__(self, host: str, port: int, share: bool = False) -> None:
        self._share, self._stopped = share, False
        self.shared_url: str | None = None
        self._before_stop: list[Callable[[], None]] = []
        self._sockets: Any = None  # the websockets library's server
        listener = _listen(host, port)
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        self._origins = Origins(host, bound.is_loopback)
        name = "localhost" if bound.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{port}"
        self._start(listener)

    def _start(self, listener: socket.socket) -> None:
        legacy = hasattr(_infra, "WebSocketServerProtocol")

        def serve(handler: Any, *_address: Any, **options: Any) -> Any:
            options["process_request"] = self._legacy_response if legacy else self._response
            options["compression"] = None  # the frames are compressed already
            made = stock(handler, sock=listener, logger=_LOG, close_timeout=1, **options)
            self._sockets = made.ws_server if legacy else made
            return made

        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore", DeprecationWarning)
            library = import_module("websockets.server" if legacy else "websockets.asyncio.server")
            stock = library.serve
            with patch.object(library, "serve", serve):
                # If viser got round the patch, it could be reached from this machine alone.
                super().__init__(
                    "127.0.0.1", listener.getsockname()[1], "aa-gaussians", verbose=False
                )
        if self._sockets is None:
            super().stop()
            raise RuntimeError("This viser cannot be kept private; install viser 0.2.7 or 1.0.0.")
        self._sockets.get_loop().set_exception_handler(_report_unless_abandoned)
        self.set_theme()

    def set_theme(self) -> None:
        self.gui.configure_theme(control_layout="collapsible", dark_mode=True, show_logo=False)

    def request_share_url(self, verbose: bool = True) -> str | None:
        """viser also calls this when a page asks, so it is where the tunnel is refused."""
        self.shared_url = super().request_share_url(verbose) if self._share else None
        if self.shared_url:
            self._origins.add_proxy(self.shared_url)
        return self.shared_url

    def before_stop(self, callback: Callable[[], None]) -> None:
        self._before_stop.append(callback)

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        for callback in self._before_stop:
            callback()
        if self.get_clients():
            self.flush()
            time.sleep(_PARTING_SECONDS)
        asyncio.run_coroutine_threadsafe(self._hang_up(), self._sockets.get_loop()).result()
        super().stop()

    async def _hang_up(self) -> None:
        """viser 0.2.7 stops its workers first, and a page that still talks gives a traceback."""
        self._sockets.close()
        await self._sockets.wait_closed()

    def _reply(self, target: str, headers: Headers) -> page.Reply | None:
        """None lets a websocket through."""
        host, origin = (",".join(headers.get_all(name)) for name in ("Host", "Origin"))
        if refusal := self._origins.refusal(host, origin if "Origin" in headers else None):
            return page.plain_reply(HTTPStatus.FORBIDDEN, refusal)
        if "Upgrade" in headers:
            return None
        return page.reply(target, "gzip" in ",".join(headers.get_all("Accept-Encoding")))

    async def _legacy_response(self, target: str, headers: Headers) -> page.Reply | None:
        return self._reply(target, headers)

    def _response(self, _connection: Any, request: Any) -> Response | None:
        if (reply := self._reply(request.path, request.headers)) is None:
            return None
        status, headers, body = reply
        return Response(status.value, status.phrase, Headers(headers), body)


@contextlib.contextmanager
def icons_kept_open() -> Iterator[None]:
    """viser 0.2.7 reads through an archive of 4,000 icons for each one that a panel uses."""
    with contextlib.ExitStack() as stack:
        if hasattr(_icons, "tarfile"):
            opened = cache(
                lambda path: contextlib.nullcontext(stack.enter_context(tarfile.open(path)))
            )
            stack.enter_context(patch.object(_icons, "tarfile", SimpleNamespace(open=opened)))
        yield


def _report_unless_abandoned(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """viser leaves tasks waiting for each page that has gone, which is harmless."""
    if not context["message"].startswith("Task was destroyed"):
        loop.default_exception_handler(context)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= _LAST_PORT:
        raise ValueError(f"the viewer's port must be from 0 to {_LAST_PORT}, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == _LAST_PORT:
                raise OSError(f"the viewer cannot listen on {host!r}: {error.strerror}") from error
            port += 1
