"""Decides what an `ns-train` command continues, and with which settings.

A resumed run keeps every setting that it had. A flag given with it is used, or refused by name.
"""

from __future__ import annotations

import os
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerfstudio.configs.dataparser_configs import all_dataparsers

from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import Checkpoint
from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.folder import checkpoints_in, find_checkpoint, folder_of
from aa_gaussians.runs.saved_config import PARSER, saved_dataset, saved_flags
from aa_gaussians.studio.compat.typed_words import typed_words
from aa_gaussians.studio.settings import (
    DATA_FLAGS,
    ORIGIN,
    flags_of,
    set_flags,
    settings_among,
    unpacked,
)

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig

_TOTAL, _METHOD = "--max-num-iterations", "--pipeline.model.render-method"
_PLACE = {"--output-dir", "--experiment-name", "--timestamp"}
_NOT_TRAINING = (
    "--steps-per-",
    "--save-only-latest-checkpoint",
    "--pipeline.datamanager.eval-downscales",
    "--pipeline.datamanager.cache-",
    "--pipeline.datamanager.max-thread-workers",
    "--pipeline.model.subpixels",
    "--pipeline.model.color-corrected-metrics",
    ORIGIN,
)
"""How the settings begin that leave the trained scene as it is."""
_DECIDED_AT_THE_START = (
    "--machine.seed",
    "--pipeline.as-published",
    "--pipeline.datamanager.hold-out-every",
    "--pipeline.datamanager.find-masks",
    "--pipeline.model.random-init",
    "--pipeline.model.init-from",
    "--pipeline.model.stereo-seeds",
    "--pipeline.model.find-sky",
    PARSER,
)
_PARSER_MAY_CHANGE = ("downscale-factor", "images-path", "masks-path", "mask-color", "alpha-color")
"""These choose pixels. The parser's other flags choose the cameras and the coordinates."""


@dataclass(frozen=True)
class Request:
    """What a command asks for, before any checkpoint is looked at."""

    config: GaussianTrainerConfig
    given: frozenset[str]  # the flags whose values the user chose
    reopens: bool  # whether it names, with --load-config, the run in whose folder it will write


def request_of(config: GaussianTrainerConfig) -> Request:
    """The config is a copy. With --load-config, it has the command's other flags too."""
    command, config = config.command, deepcopy(config)
    config.command = None
    if command is None:
        given = _given_flags(config)
        if config.folder:  # a program has loaded it
            return Request(config, frozenset(flags_of(config)), reopens=True)
        if (source := config.load_source()) and not given.intersection(DATA_FLAGS):
            dataset = saved_dataset(folder_of(find_checkpoint(source, config.load_step)))
            if dataset is None:
                raise CheckpointError(f"{source} has no config.yml to name its dataset; add --data")
            config.set_dataset(dataset)
        return Request(config, given, reopens=False)

    if command.method_name != config.method_name:
        raise CheckpointError(
            f"{command.load_config} is a run of {config.method_name}, not {command.method_name}. "
            f"Resume it with ns-train {config.method_name}."
        )
    given, values = _given_flags(command) - {"--load-config"}, flags_of(command)
    if given.intersection(DATA_FLAGS):
        config.set_dataset(command.pipeline.datamanager.location())
    dataset, folder = config.pipeline.datamanager.location(), config.folder
    set_flags(config, {flag: values[flag] for flag in given})
    config.set_dataset(dataset)
    if folder and given & _PLACE:
        config.folder = None
        if config.get_base_dir().resolve() == folder:
            config.folder = folder
        elif not config.load_source() and checkpoints_in(folder / config.relative_model_dir):
            config.load_dir = folder
    return Request(config, frozenset(flags_of(config)), reopens=config.folder is not None)


def _given_flags(config: GaussianTrainerConfig) -> frozenset[str]:
    """Those that were typed, and those that a program has changed from the method's defaults."""
    typed, default = typed_words("nerfstudio.scripts.train"), config.of_the_bare_command()
    parser = type(config.pipeline.datamanager.dataparser)
    named = any(type(each) is parser and name in typed for name, each in all_dataparsers.items())
    if parser is not type(default.pipeline.datamanager.dataparser):
        default.pipeline.datamanager.dataparser, named = parser(), True
    typed |= {f"{PARSER}.{word[2:]}" for word in typed if word.startswith("--")}
    defaults, values = flags_of(default), flags_of(config)
    given = {flag for flag, value in values.items() if flag in typed or value != defaults.get(flag)}
    if named or any(flag.startswith(PARSER) for flag in given.difference(DATA_FLAGS)):
        given.add(PARSER)
    return frozenset(given)


def resume(request: Request) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to continue, if any, and a line for each setting that the command changes.

    The request's config gets the run's settings, and is left with no flag that names another run.
    """
    config = request.config
    path, on_purpose = _checkpoint_to_continue(request)
    source, step = config.load_source(), config.load_step
    config.load_dir = config.load_checkpoint = config.load_step = None
    if path is None:
        afresh = f"{config.get_base_dir()} holds no checkpoint, so training starts at step 0"
        return None, [afresh] if request.reopens else []
    found = checkpoint.read(path)
    saved = _saved_settings(found)
    at_step = "" if step is None else f" at step {step}"
    origin = f"{os.path.abspath(source)}{at_step}" if source else None
    if origin and not on_purpose and saved.get(ORIGIN, origin) != origin:
        raise _occupied(config, f"that did not start from {origin}")

    wanted = settings_among(flags_of(config))
    # Without a flag that asks for a resume, only the very same command may continue a run.
    implied = frozenset(wanted) - _defaults_changed_since(found)
    given = request.given if on_purpose or source else request.given | implied
    before = settings_among(flags_of(config.of_the_bare_command())) | saved
    changed = {
        flag: (before[flag], wanted[flag])
        for flag in sorted(given - {ORIGIN})
        if flag in wanted and flag in before and wanted[flag] != before[flag]
    }
    if PARSER not in saved:  # a checkpoint of format 1, without its config.yml
        changed = {flag: pair for flag, pair in changed.items() if not flag.startswith(PARSER)}
    if _METHOD not in given and wanted[_METHOD] != saved[_METHOD]:
        _require_the_runs_command(config, found, saved[_METHOD])
    training = {flag: pair for flag, pair in changed.items() if not flag.startswith(_NOT_TRAINING)}
    for flag, (old, new) in training.items():
        if not on_purpose:
            raise _occupied(config, f"with {_shown(flag, old)} and not {new}")
        if reason := _why_not(flag, new, found):
            raise CheckpointError(
                f"{found.path} was trained with {_shown(flag, old)}, and cannot be resumed with "
                f"{new}: {reason}."
            )

    dataset = config.pipeline.datamanager.location()
    set_flags(config, {flag: value for flag, value in saved.items() if flag not in given})
    config.set_dataset(dataset)
    if source and not _is_within(source, config):
        config.resumed_from = origin
    _require_steps_left(config.max_num_iterations, found, set(training) - {_TOTAL})
    return found, [f"{flag} changes from {old} to {new}" for flag, (old, new) in changed.items()]


def _checkpoint_to_continue(request: Request) -> tuple[Path | None, bool]:
    """The file, and whether the command names it, as against finding it in the output folder."""
    config = request.config
    own, source = checkpoints_in(config.get_checkpoint_dir()), config.load_source()
    if config.load_checkpoint and (config.load_dir or config.load_step is not None):
        raise CheckpointError("--load-checkpoint cannot go with --load-dir or --load-step")
    if source is None and config.load_step is not None:
        if not request.reopens:
            raise CheckpointError("--load-step needs --load-dir or --load-config")
        source = config.get_checkpoint_dir()
    if source is None:
        return (own[-1] if own else None), request.reopens
    if own and not _is_within(source, config):
        return own[-1], False  # as when a scheduler starts the same command again
    named = find_checkpoint(source, config.load_step)
    if own and named.resolve() != own[-1].resolve():
        raise _occupied(config, f"that has gone on from {named.name} to {own[-1].name}")
    return named, True


def _is_within(path: Path, config: GaussianTrainerConfig) -> bool:
    return path.resolve().is_relative_to(config.get_base_dir().resolve())


def _saved_settings(found: Checkpoint) -> dict[str, Any]:
    settings = unpacked(found.state["settings"])
    if found.state["format_version"] == 1:  # it has the training flags, and config.yml the rest
        return settings_among(saved_flags(found.folder)) | settings
    return settings


def _defaults_changed_since(found: Checkpoint) -> set[str]:
    """The flags for which the command that began this run would now give another value."""
    return {"--pipeline.model.ssim-lambda"} if found.state["format_version"] == 1 else set()


def _require_the_runs_command(config: GaussianTrainerConfig, found: Checkpoint, own: str) -> None:
    """`ns-train aaa-gaussians` asks for aaa as much as a flag would, so it cannot mean mip."""
    name = found.state.get("command") or saved_flags(found.folder).get("--method-name")
    if name != config.method_name:
        wanted = config.pipeline.model.render_method
        raise CheckpointError(
            f"{found.path} was trained as {own}, and {config.method_name} trains {wanted}. Add "
            f"{_METHOD} {wanted} to switch, or resume it with ns-train {name or 'as it was begun'}."
        )


def _why_not(flag: str, value: Any, found: Checkpoint) -> str | None:
    """The reason why a resumed run could not honour this flag."""
    if flag.startswith(_DECIDED_AT_THE_START) and not flag.endswith(_PARSER_MAY_CHANGE):
        return "that is decided when a run begins. Leave it out, or start a new run"
    if flag == "--pipeline.model.grid-shape" and found.state.get("exposures"):
        return "its grids already have a shape"
    has_depth = (found.state.get("outset") or {}).get("has_depth")
    if flag == "--pipeline.model.depth-weight" and value and not has_depth:
        return "it began without depth maps"
    terms = found.state["fitter"]["parameters"]["values"]["sh"].shape[1]
    if flag == "--pipeline.model.sh-degree" and (value + 1) ** 2 < terms:
        return "its colours already have a higher degree"
    return None


def _require_steps_left(total: int, found: Checkpoint, changed: set[str]) -> None:
    done = found.step + 1
    if total < done:
        raise CheckpointError(f"{_TOTAL} counts the whole run, which has done {done}, over {total}")
    if total == done and changed:
        raise CheckpointError(
            f"{found.path} has done all its {total} steps, so {', '.join(sorted(changed))} would "
            f"train nothing. Give a larger {_TOTAL} too."
        )


def _occupied(config: GaussianTrainerConfig, how: str) -> CheckpointError:
    return CheckpointError(
        f"{config.get_base_dir()} already holds a run, {how}. "
        "Choose another --timestamp or --experiment-name."
    )


def _shown(flag: str, value: Any) -> str:
    if flag == PARSER:
        return f"the parser {value}"
    return f"{flag.replace(f'{PARSER}.', '--')} {value}"
