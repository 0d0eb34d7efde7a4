"""Reads a run's config.yml as plain values, without nerfstudio and without running its code."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.folder import CONFIG, relocated

PARSER = "--pipeline.datamanager.dataparser"
"""The setting that holds the name of the parser's config class. Its flags continue this name."""
_CLASS = "_target"


def flag_of(*names: str) -> str:
    return "--" + ".".join(names).replace("_", "-")


def saved_flags(run: Path) -> dict[str, Any]:
    """Every value in the run's config.yml, by its flag. Empty if there is no such file."""
    file = run / CONFIG
    if not file.is_file():
        return {}
    try:
        tree = yaml.load(file.read_text("utf8"), _PlainLoader)
        if not isinstance(tree, dict):
            raise ValueError("it holds no settings")
    except (yaml.YAMLError, ValueError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from error
    return dict(_flags(tree))


def saved_dataset(run: Path) -> Path | None:
    """Where the dataset that the run's config.yml names is now."""
    flags = saved_flags(run)
    data = flags.get("--pipeline.datamanager.data") or flags.get(f"{PARSER}.data")
    if data is None:
        return None
    names = ("--output-dir", "--experiment-name", "--method-name", "--timestamp")
    was = flags.get("--folder") or Path(*(str(flags.get(name)) for name in names))
    return relocated(Path(data), flags.get("--launched-in") or Path.cwd(), was, run.resolve())


def _flags(tree: dict, *above: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if name == _CLASS:
            yield flag_of(*above), value
        elif isinstance(value, dict):
            yield from _flags(value, *above, str(name))
        else:
            yield flag_of(*above, str(name)), value


class _PlainLoader(yaml.SafeLoader):
    """An object becomes the dictionary of its fields, with its class's name as `_target`."""

    def construct_python(self, tag: str, node: Any) -> Any:
        if tag.startswith("object:"):
            return self.construct_mapping(node, deep=True) | {_CLASS: tag.removeprefix("object:")}
        if tag.startswith("object/apply:pathlib."):
            return Path(*self.construct_sequence(node))
        return tuple(self.construct_sequence(node, deep=True)) if tag == "tuple" else None


_PlainLoader.add_multi_constructor("tag:yaml.org,2002:python/", _PlainLoader.construct_python)
