"""A config as flags with values, which is how a checkpoint stores it and a resume compares it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from nerfstudio.configs.dataparser_configs import all_dataparsers

from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.saved_config import PARSER, flag_of

DATA_FLAGS = ("--data", "--pipeline.datamanager.data", f"{PARSER}.data")
ORIGIN = "--resumed-from"

_OF_THE_RUN = (
    "--max-num-iterations",
    "--machine.seed",
    "--pipeline.",
    "--optimizers.",
    "--steps-per-",
    "--save-only-latest-checkpoint",
    ORIGIN,
)
"""How the run's own flags begin. The others say where it is, and how one command is to run it."""
_PLAIN = (type(None), bool, int, float, str)


def flags_of(config: Any) -> dict[str, Any]:
    """Every value in a config, by its flag."""
    values = {flag: holder[name] for flag, holder, name in _leaves(config)}
    return {PARSER: _class_name(config.pipeline.datamanager.dataparser)} | values


def set_flags(config: Any, values: dict[str, Any]) -> None:
    """Flags that the config does not have are passed over."""
    data = config.pipeline.datamanager
    if values.get(PARSER, _class_name(data.dataparser)) != _class_name(data.dataparser):
        data.dataparser = _parser_named(values[PARSER])
    for flag, holder, name in _leaves(config):
        if flag in values:
            holder[name] = values[flag]


def settings_among(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that a resumed run keeps."""
    return {
        flag: value
        for flag, value in flags.items()
        if flag.startswith(_OF_THE_RUN)
        and flag not in (*DATA_FLAGS, "--pipeline.checkpoint-file")
        and _storable(value)
    }


def packed(settings: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint, which cannot hold a Path."""
    return {k: {"path": str(v)} if isinstance(v, Path) else v for k, v in settings.items()}


def unpacked(stored: dict[str, Any]) -> dict[str, Any]:
    return {k: Path(v["path"]) if isinstance(v, dict) else v for k, v in stored.items()}


def add_missing_fields(config: Any) -> None:
    """Give a config from an earlier release the defaults of the flags that have come since."""
    for each in fields(config):
        if each.name not in vars(config):
            if each.default_factory is not MISSING:
                vars(config)[each.name] = each.default_factory()
            elif each.default is not MISSING:
                vars(config)[each.name] = each.default
        if _is_config(value := vars(config).get(each.name)):
            add_missing_fields(value)


def _leaves(config: Any, *above: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each flag, with the dictionary that holds its value and its key there."""
    holder = config if isinstance(config, dict) else vars(config)
    names = list(config) if isinstance(config, dict) else [each.name for each in fields(config)]
    for name in names:
        if isinstance(holder.get(name), dict) or _is_config(holder.get(name)):
            yield from _leaves(holder[name], *above, str(name))
        elif name != "_target" and name in holder:
            yield flag_of(*above, str(name)), holder, name


def _is_config(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _storable(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(type(each) in _PLAIN for each in value)
    return type(value) in _PLAIN or isinstance(value, Path)


def _class_name(parser: Any) -> str:
    return f"{type(parser).__module__}.{type(parser).__name__}"


def _parser_named(name: str) -> Any:
    """Only among those installed, so that a checkpoint cannot choose code to import."""
    for parser in all_dataparsers.values():
        if _class_name(parser) == name:
            return type(parser)()
    raise CheckpointError(f"The run was trained with the parser {name}, which is not installed")
