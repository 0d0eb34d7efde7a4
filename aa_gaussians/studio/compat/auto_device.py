"""Lets `--machine.device-type auto` pass the check that ns-train has on nerfstudio's main branch.

That check compares the flag with a list of devices, before any of our code runs. Other methods'
flags cannot take the value `auto`, so nothing changes for them.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec

_MODULE = "nerfstudio.utils.available_devices"


def accept_auto() -> None:
    if find_spec(_MODULE) is None:  # the release on PyPI has no such check
        return
    stock = import_module(_MODULE).get_available_devices

    def with_auto() -> list[str]:
        return [*stock(), "auto"]

    # ns-train has its own reference, if it was imported before this package.
    for name in (_MODULE, "nerfstudio.scripts.train"):
        if hasattr(module := sys.modules.get(name), "get_available_devices"):
            vars(module)["get_available_devices"] = with_auto
