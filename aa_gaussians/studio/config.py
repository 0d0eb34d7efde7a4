"""The flags of ns-train, and what makes a saved config.yml resumable and usable from anywhere."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from nerfstudio.configs.base_config import (
    LocalWriterConfig,
    LoggingConfig,
    MachineConfig,
    ViewerConfig,
)
from nerfstudio.engine.trainer import TrainerConfig
from tyro.conf import Suppress

from aa_gaussians.method import MethodName
from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import CheckpointError
from aa_gaussians.studio.launch import Launcher, plain_errors
from aa_gaussians.studio.model import GaussianModelConfig
from aa_gaussians.studio.pipeline import GaussianPipelineConfig
from aa_gaussians.training.recipe import FULL_RUN

RENDER_METHODS: dict[str, MethodName] = {
    "mip-splatting": "mip",
    "analytic-splatting": "analytic",
    "aaa-gaussians": "aaa",
}
_LOOPBACK = "127.0.0.1"
_NOT_TRAINING = {"_target", "camera_optimizer", "subpixels", "color_corrected_metrics"}


@dataclass
class AutoMachineConfig(MachineConfig):
    """The devices to train on."""

    device_type: Literal["auto", "cpu", "cuda"] = "auto"  # type: ignore[assignment]
    """auto: a GPU where one can be used, else the CPU."""


@dataclass
class GaussianTrainerConfig(TrainerConfig):
    """A training run."""

    _target: type = field(default_factory=lambda: Launcher)
    machine: AutoMachineConfig = field(default_factory=AutoMachineConfig)
    pipeline: GaussianPipelineConfig = field(default_factory=GaussianPipelineConfig)
    logging: LoggingConfig = field(
        default_factory=lambda: LoggingConfig(
            steps_per_log=50, local_writer=LocalWriterConfig(enable=False), profiler="none"
        )
    )
    viewer: ViewerConfig = field(
        default_factory=lambda: ViewerConfig(
            websocket_host=_LOOPBACK, quit_on_train_completion=True, max_num_display_images=128
        )
    )
    max_num_iterations: int = FULL_RUN
    """The steps in the whole run, resumed or not. Every schedule scales with it."""
    steps_per_save: int | None = None  # type: ignore[assignment]
    """The steps between checkpoints. By default, there is one every two minutes."""
    steps_per_eval_image: int = 1000
    """With a logger, the steps between pictures and scores of one eval view."""
    steps_per_eval_all_images: int = 10_000
    """With a logger, the steps between scores of all eval views. The end is always scored."""
    show_progress: bool = True
    """Print a progress bar."""

    method_name: Suppress[str] = "mip-splatting"  # ns-eval looks the method up by it
    launched_in: Suppress[Path | None] = None
    processes: Suppress[tuple[int, int] | None] = None  # see `launch`

    # The step is one fused operation, without torch's optimizers.
    optimizers: Suppress[dict] = field(default_factory=dict)
    gradient_accumulation_steps: Suppress[dict] = field(default_factory=dict)
    steps_per_eval_batch: Suppress[int] = 0
    mixed_precision: Suppress[bool] = False
    use_grad_scaler: Suppress[bool] = False
    log_gradients: Suppress[bool] = False
    load_scheduler: Suppress[bool] = True
    prompt: Suppress[None] = None

    @staticmethod
    def for_method(name: str) -> GaussianTrainerConfig:
        model = GaussianModelConfig(render_method=RENDER_METHODS[name])
        pipeline = GaussianPipelineConfig(model=model)
        return GaussianTrainerConfig(method_name=name, pipeline=pipeline, vis="viewer")

    def __setattr__(self, name: str, value: Any) -> None:
        # ns-viewer swaps in a viewer config of its own, which by default listens to everyone.
        swapped = name == "viewer" and name in vars(self) and value.websocket_host == "0.0.0.0"
        if swapped and not any(argument.endswith("0.0.0.0") for argument in sys.argv):
            value = replace(value, websocket_host=_LOOPBACK)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On loading, take relative paths from where training began, if they are still there."""
        vars(self).update(state)
        data = self.pipeline.datamanager
        paths = [(self, "data"), (data, "data"), (data.dataparser, "data"), (self, "output_dir")]
        for owner, name in [*paths, (self, "load_dir"), (self, "load_checkpoint")]:
            path = getattr(owner, name)
            if self.launched_in and path and (self.launched_in / path).exists():
                setattr(owner, name, self.launched_in / path)

    def has_logger(self) -> bool:
        return self.is_tensorboard_enabled() or self.is_wandb_enabled() or self.is_comet_enabled()

    def process_counts(self) -> tuple[int, int]:
        """The processes on each machine, and the machines."""
        return self.processes or (self.machine.num_devices, self.machine.num_machines)

    def set_experiment_name(self) -> None:
        if self.experiment_name is None:
            data = Path(os.path.abspath(self.pipeline.datamanager.location()))
            self.experiment_name = (data.parent if data.is_file() else data).stem

    def print_to_terminal(self) -> None:
        """The 150 lines would bury what matters, and config.yml has them."""

    def save_config(self) -> None:
        """ns-train's last call before it launches, and the only one made in a single process."""
        try:
            self._validate()
        except ValueError as error:
            sys.exit(f"Error: {error}")
        with plain_errors():
            self._adopt_resumed_settings()
        self.launched_in = Path.cwd()
        file = self.get_base_dir() / "config.yml"
        if not (file.exists() and checkpoint.checkpoints_in(self.get_checkpoint_dir())):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(yaml.dump(self), "utf8")
        self.processes = self.process_counts()
        self.machine = replace(self.machine, num_devices=1, num_machines=1)

    def _validate(self) -> None:
        for name, value in {
            "max_num_iterations": self.max_num_iterations,
            "num_devices": self.machine.num_devices,
            "num_machines": self.machine.num_machines,
        }.items():
            if value < 1:
                raise ValueError(f"{name} must be 1 or more, not {value}")
        if not 0 <= self.machine.machine_rank < self.machine.num_machines:
            raise ValueError(
                f"machine_rank must be under num_machines, {self.machine.num_machines}"
            )
        self.pipeline.datamanager.validate()
        self.pipeline.model.validate()

    def checkpoint_to_resume(self) -> Path | None:
        """The run's own last checkpoint, else the one that the load flags name."""
        if own := checkpoint.checkpoints_in(self.get_checkpoint_dir()):
            return own[-1]
        if self.load_dir is None:
            return self.load_checkpoint
        folder = self.load_dir
        if (folder / self.relative_model_dir).is_dir():
            folder /= self.relative_model_dir
        if self.load_step is not None:
            return checkpoint.checkpoint_path(folder, self.load_step)
        if found := checkpoint.checkpoints_in(folder):
            return found[-1]
        raise CheckpointError(f"{self.load_dir} holds no checkpoint")

    def settings(self) -> dict[str, Any]:
        """The flags that decide what training does."""
        return {flag: getattr(owner, name) for flag, owner, name in self._setting_fields()}

    def _setting_fields(self) -> Iterator[tuple[str, object, str]]:
        model, poses = self.pipeline.model, self.pipeline.model.camera_optimizer
        data = self.pipeline.datamanager
        groups = [
            ("", self, ["max_num_iterations"]),
            ("machine.", self.machine, ["seed"]),
            ("pipeline.", self.pipeline, ["as_published"]),
            ("pipeline.datamanager.", data, ["train_downscales", "hold_out_every"]),
            ("pipeline.model.", model, vars(model).keys() - _NOT_TRAINING),
            ("pipeline.model.camera_optimizer.", poses, vars(poses).keys() - _NOT_TRAINING),
        ]
        for prefix, owner, names in groups:
            for name in sorted(names):
                yield f"--{prefix}{name}".replace("_", "-"), owner, name

    def _adopt_resumed_settings(self) -> None:
        """A resumed run is the same run: a flag left at its default keeps the value it had."""
        path = self.checkpoint_to_resume()
        if path is None:
            return
        saved = checkpoint.read(path)[1]["settings"]
        defaults = self.for_method(self.method_name).settings()
        in_place = path.parent == self.get_checkpoint_dir()
        for flag, owner, name in self._setting_fields():
            value = getattr(owner, name)
            if value == saved.get(flag, value):
                continue
            if in_place:
                raise CheckpointError(
                    f"{self.get_base_dir()} already holds a run, with {flag} {saved[flag]} and not "
                    f"{value}. Choose another --timestamp or --experiment-name."
                )
            if value == defaults[flag]:
                setattr(owner, name, saved[flag])
