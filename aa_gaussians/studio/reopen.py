"""Fits a config that is being loaded to the place where its run is now."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from aa_gaussians.runs.folder import CONFIG, checkpoints_in, find_checkpoint, relocated, step_of
from aa_gaussians.studio.compat.config_origin import Origin
from aa_gaussians.studio.compat.plain_errors import print_input_faults_plainly
from aa_gaussians.studio.compat.viewer_address import LOOPBACK
from aa_gaussians.studio.report import print_how_to_resume, warn
from aa_gaussians.studio.settings import add_missing_fields

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig


def reopen(config: GaussianTrainerConfig, origin: Origin) -> None:
    add_missing_fields(config)
    launched_in = config.launched_in or Path.cwd()
    was = launched_in / config.get_base_dir()
    folder = _folder_of(config, origin, launched_in, was)

    def moved(path: Path) -> Path:
        return relocated(path, launched_in, was, folder or was)

    config.set_dataset(moved(config.pipeline.datamanager.location()))
    config.folder, config.command = folder, origin.command
    if folder is None:
        config.timestamp = "{timestamp}"
    elif folder.parent.name == config.method_name and len(folder.parents) > 2:
        config.output_dir, config.timestamp = folder.parents[2], folder.name
        config.experiment_name = folder.parents[1].name

    # Format 1 kept the flags that named the run which this one continued.
    if config.load_source() and checkpoints_in(config.get_checkpoint_dir()):
        config.load_dir = config.load_checkpoint = config.load_step = None
    config.load_dir = config.load_dir and moved(config.load_dir)
    config.load_checkpoint = config.load_checkpoint and moved(config.load_checkpoint)

    # Only the present command may open the viewer to others, or hold training back.
    config.viewer.websocket_host, config.viewer.make_share_url = LOOPBACK, False
    config.start_paused = False

    if origin.file and origin.command is None:  # a command that shows the run
        print_input_faults_plainly()
        if not (dataset := config.pipeline.datamanager.location()).exists():
            warn(f"The run's capture is no longer at {dataset}. To tell the run where it is:")
            print_how_to_resume(config.method_name, config.get_base_dir(), "--data", "NEW_PLACE")
        models = config.get_checkpoint_dir()
        found = find_checkpoint(models if models.is_dir() else models.parent, config.load_step)
        # With a step, nerfstudio does not list the folder, where any other file would stop it.
        config.pipeline.checkpoint_file, config.load_step = found, step_of(found)


def _folder_of(
    config: GaussianTrainerConfig, origin: Origin, launched_in: Path, was: Path
) -> Path | None:
    """None for a config that is given to ns-train as the pattern for a new run."""
    if origin.file is None:  # as nerfstudio would: from the working directory, if it is there
        here = was.relative_to(launched_in) if was.is_relative_to(launched_in) else was
        return (here if here.exists() else was).resolve()
    for folder in (origin.file.parent.resolve(), origin.file.resolve().parent):
        if checkpoints_in(folder / config.relative_model_dir):
            return folder
    is_pattern = origin.command is not None and origin.file.name != CONFIG
    return None if is_pattern else origin.file.resolve().parent
