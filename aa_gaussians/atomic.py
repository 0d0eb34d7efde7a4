"""Writing a file so that a failure, or a kill, never leaves a part of it."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` only once they are all on disk.

    Until then they are in `partial`, which must be on the same file system. By default it is a
    hidden file beside `path`. The folder of `path` is made if it is missing.
    """
    path = path.resolve()
    partial = partial or path.with_name(f".{uuid.uuid4().hex}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as stream:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files by their paths within `folder`. None is replaced until all are on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", folder) as staging:
        for name, data in files.items():
            with replacing(Path(staging, name)) as stream:
                stream.write(data)
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Path(staging, name).replace(folder / name)
