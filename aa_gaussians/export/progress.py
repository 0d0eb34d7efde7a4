"""The bar that a long stage of an export shows."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from rich.progress import track


def progress[Item](items: Iterable[Item], title: str, total: int) -> Iterable[Item]:
    return track(items, title, total, transient=True, disable=not sys.stdout.isatty())
