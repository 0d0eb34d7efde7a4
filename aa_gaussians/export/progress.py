"""The bar that a long stage of an export shows."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from rich.progress import track

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], title: str, total: int) -> Iterable[_Item]:
    return track(items, title, total, transient=True, disable=not sys.stdout.isatty())
