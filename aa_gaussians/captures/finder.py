"""Files by the names that a listing gives them, which another system may have spelt otherwise."""

from __future__ import annotations

import os
import unicodedata
from pathlib import Path

from aa_gaussians.captures.image_files import SUFFIXES, CaptureError


def listed_path(folder: Path, name: str) -> Path:
    """Listings made on Windows have backslashes."""
    return folder / name.replace("\\", "/")


class Finder:
    """Ignores letter case and the form of accents, as Windows and macOS do, unless `exact`."""

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self._contents: dict[Path, dict[str, list[str]]] = {}

    def file(self, path: Path) -> Path | None:
        found = self._respelt(path)
        return found if found and found.is_file() else None

    def folder(self, path: Path) -> Path | None:
        found = self._respelt(path)
        return found if found and found.is_dir() else None

    def image(self, path: Path) -> Path | None:
        """Blender's and instant-ngp's listings may leave out the extension."""
        suffixes = ("", ".png") if self._exact else ("", *SUFFIXES)
        return next(filter(None, (self.file(Path(f"{path}{end}")) for end in suffixes)), None)

    def within(self, folder: Path, name: str) -> Path | None:
        """As `file`, but quick for the many names that are tried and do not exist."""
        return self.file(folder / name) if _plain(name) in self._spellings(folder) else None

    def names_in(self, folder: Path) -> list[str]:
        return [name for names in self._spellings(folder).values() for name in names]

    def _respelt(self, path: Path) -> Path | None:
        if os.path.exists(path):
            return path
        if self._exact or path.parent == path or not (folder := self._respelt(path.parent)):
            return None
        names = self._spellings(folder).get(_plain(path.name), [])
        if len(names) > 1 and path.name not in names:
            raise CaptureError(f"{path} could mean {' or '.join(names)}: rename one of them")
        return folder / (path.name if len(names) > 1 else names[0]) if names else None

    def _spellings(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._contents:
            spellings = self._contents.setdefault(folder, {})
            for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
                spellings.setdefault(_plain(name), []).append(name)
        return self._contents[folder]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
