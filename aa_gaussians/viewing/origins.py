"""Which requests a viewer answers.

A browser lets any page open a websocket to any address, loopback included, and only says in the
Origin header which page it was. A site can also point its own name at 127.0.0.1 (DNS rebinding),
and its page is then of the same origin. So the Host must be a name that no stranger controls.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from urllib.parse import urlsplit

NAMES_VARIABLE = "AA_GAUSSIANS_VIEWER_NAMES"


class Origins:
    def __init__(self, host: str, loopback: bool) -> None:
        """`host` is the address that the user chose to listen on, as typed."""
        listed = os.environ.get(NAMES_VARIABLE, "").lower().replace(",", " ").split()
        self._proxies = {_hostname(name if "//" in name else f"//{name}") for name in listed}
        self._own = {"localhost", host.lower()}
        if not loopback:
            name = socket.gethostname().lower()
            self._own |= {name, f"{name.partition('.')[0]}.local", socket.getfqdn().lower()}

    def add_proxy(self, url: str) -> None:
        """Trust an address that forwards to the viewer."""
        self._proxies.add(_hostname(url))

    def refusal(self, host: str, origin: str | None) -> str | None:
        """Why a request with these headers is refused, or None. Only browsers send an origin."""
        name = _hostname(f"//{host}")
        if not name or not (name in self._own or name in self._proxies or _is_address(name)):
            return self._unknown(name)
        # The port is not compared with ours, since an SSH tunnel may have another.
        if origin is None or origin.lower() in (
            f"http://{host.lower()}",
            f"https://{host.lower()}",
        ):
            return None
        name = _hostname(origin)  # a proxy may have rewritten the host
        return None if name and name in self._proxies else "Only the viewer's own page may connect."

    @staticmethod
    def _unknown(name: str) -> str:
        return (
            f"This viewer does not answer to the name {name!r}. If that is your name for its "
            f"machine, or your proxy's, list it in {NAMES_VARIABLE} and start the viewer again."
        )


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
