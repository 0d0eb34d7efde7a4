"""The flags of ns-train, which a run keeps in its config.yml."""

from __future__ import annotations

import os
from copy import deepcopy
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

from aa_gaussians.atomic import replacing
from aa_gaussians.method import TRAITS, MethodName
from aa_gaussians.runs.folder import CONFIG
from aa_gaussians.studio.compat.auto_device import accept_auto
from aa_gaussians.studio.compat.config_origin import config_origin
from aa_gaussians.studio.compat.external_methods import list_external_methods_quickly
from aa_gaussians.studio.compat.one_process import hide_process_counts
from aa_gaussians.studio.compat.viewer_address import LOOPBACK, private_by_default
from aa_gaussians.studio.launch import Launcher
from aa_gaussians.studio.model import GaussianModelConfig
from aa_gaussians.studio.pipeline import GaussianPipelineConfig
from aa_gaussians.studio.reopen import reopen
from aa_gaussians.training.schedule import FULL_RUN

RENDER_METHODS: dict[str, MethodName] = {
    traits.command: name for name, traits in TRAITS.items() if traits.command
}

accept_auto()
list_external_methods_quickly()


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
            websocket_host=LOOPBACK, quit_on_train_completion=True, max_num_display_images=128
        )
    )
    vis: Literal[
        "viewer",
        "wandb",
        "tensorboard",
        "comet",
        "viewer+wandb",
        "viewer+tensorboard",
        "viewer+comet",
    ] = "viewer"
    """The viewer, a logger, or both."""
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
    load_config: Path | None = None
    """Resume the run whose config.yml this is, in its own folder."""
    load_dir: Path | None = None
    """Continue the run in this folder as a new run, and leave it as it is."""

    method_name: Suppress[str] = "mip-splatting"  # ns-eval looks the method up by it
    # Where the run was when this was saved, and the working directory then.
    folder: Suppress[Path | None] = None
    launched_in: Suppress[Path | None] = None
    resumed_from: Suppress[str | None] = None
    processes: Suppress[tuple[int, int] | None] = None  # see compat/one_process.py

    # The step is one fused operation. Optimizers are for a model subclass's own parameters.
    optimizers: Suppress[dict] = field(default_factory=dict)
    gradient_accumulation_steps: Suppress[dict] = field(default_factory=dict)
    steps_per_eval_batch: Suppress[int] = 0
    mixed_precision: Suppress[bool] = False
    use_grad_scaler: Suppress[bool] = False
    log_gradients: Suppress[bool] = False
    load_scheduler: Suppress[bool] = True
    prompt: Suppress[None] = None

    command = None  # with --load-config, what ns-train parsed beside it; not a field

    @staticmethod
    def for_method(name: str) -> GaussianTrainerConfig:
        model = GaussianModelConfig(render_method=RENDER_METHODS[name])
        return GaussianTrainerConfig(method_name=name, pipeline=GaussianPipelineConfig(model=model))

    def of_the_bare_command(self) -> GaussianTrainerConfig:
        """What `ns-train` with this method's name and no flags would parse."""
        if self.method_name in RENDER_METHODS:
            return self.for_method(self.method_name)
        from nerfstudio.configs.method_configs import all_methods  # which imports this module

        registered = all_methods.get(self.method_name)
        return deepcopy(registered) if isinstance(registered, type(self)) else type(self)()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, private_by_default(value) if name == "viewer" else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if origin := config_origin():
            reopen(self, origin)

    def has_logger(self) -> bool:
        return self.is_tensorboard_enabled() or self.is_wandb_enabled() or self.is_comet_enabled()

    def load_source(self) -> Path | None:
        return self.load_checkpoint or self.load_dir

    def set_dataset(self, path: Path) -> None:
        """nerfstudio has three flags for it."""
        data = self.pipeline.datamanager
        self.data = data.data = data.dataparser.data = Path(os.path.abspath(path))

    def set_experiment_name(self) -> None:
        if self.experiment_name is None:
            data = Path(os.path.abspath(self.pipeline.datamanager.location()))
            self.experiment_name = (data.parent if data.is_file() else data).stem

    def get_base_dir(self) -> Path:
        return self.folder or super().get_base_dir()

    def print_to_terminal(self) -> None:
        """The 150 lines would bury what matters, and config.yml has them."""

    def save_config(self) -> None:
        """ns-train's last call before it launches. The trainer calls `write` once it is ready."""
        hide_process_counts(self)

    def write(self) -> None:
        folder = self.get_base_dir().resolve()
        saved = replace(self, folder=folder, launched_in=Path.cwd())
        with replacing(folder / CONFIG) as file:
            yaml.dump(saved, file, encoding="utf8")

    def validate(self) -> None:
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
        if self.machine.num_machines > 1 and self.machine.dist_url == "auto":
            raise ValueError("several machines need --machine.dist-url tcp://HOST:PORT")
        self.pipeline.datamanager.validate()
        self.pipeline.model.validate()
        self.pipeline.datamanager.check_location()
