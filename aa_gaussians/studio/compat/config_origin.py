"""Tells a config which file it is being loaded from, and for which command.

nerfstudio loads the text of config.yml, and finds the checkpoints by the paths written in it. So a
run that was copied would read and overwrite the original. `ns-train --load-config` also drops
every other flag. Neither has a hook, so both are read from the function that called the loader.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from aa_gaussians.studio.compat import HostChanged


@dataclass(frozen=True)
class Origin:
    file: Path | None  # None if a program of the user's own is loading it
    command: Any = None  # the config that ns-train parsed from its command line


def config_origin() -> Origin | None:
    """For a `__setstate__`. None if that is restoring a copy or a pickle, and not a file."""
    frames = _callers()
    while frames and _module(frames[0]).partition(".")[0] not in ("yaml", "copy"):
        frames.pop(0)
    if not frames or _module(frames[0]) != "yaml.constructor":
        return None
    loader = next(frame for frame in frames if not _module(frame).startswith("yaml"))
    module, function, names = _module(loader), loader.f_code.co_name, loader.f_locals
    try:
        if (module, function) == ("nerfstudio.utils.eval_utils", "eval_setup"):
            return Origin(Path(names["config_path"]))
        if (module, function) == ("nerfstudio.scripts.train", "main"):
            return Origin(Path(names["config"].load_config), names["config"])
    except (KeyError, AttributeError, TypeError) as error:
        raise HostChanged(f"{module}.{function} keeps the path of config.yml") from error
    if module.startswith("nerfstudio."):
        raise HostChanged("only eval_setup and ns-train's main load a config.yml")
    return Origin(None)


def is_running(module: str, function: str) -> bool:
    """Whether that function of nerfstudio's is among our callers."""
    return any((_module(each), each.f_code.co_name) == (module, function) for each in _callers())


def _callers() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames


def _module(frame: FrameType) -> str:
    """Also for a script that was run by its path or with -m, whose name is __main__."""
    name, file = frame.f_globals.get("__name__", ""), Path(frame.f_code.co_filename)
    if name == "__main__" and file.match("nerfstudio/scripts/*.py"):
        return f"nerfstudio.scripts.{file.stem}"
    if name == "__main__" and file.match("nerfstudio/scripts/viewer/*.py"):
        return f"nerfstudio.scripts.viewer.{file.stem}"
    return name
