"""The pipeline that ns-eval, ns-render, ns-export and ns-viewer load a run into."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from nerfstudio.data.scene_box import SceneBox
from nerfstudio.pipelines.base_pipeline import Pipeline, VanillaPipeline, VanillaPipelineConfig
from nerfstudio.utils.rich_utils import CONSOLE
from rich.progress import track
from torch import Tensor
from torchvision.utils import save_image
from tyro.conf import Suppress

from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.captures.stored import StoredCapture
from aa_gaussians.evaluation.levels import Scorer, summarise
from aa_gaussians.evaluation.lpips import Lpips, LpipsUnavailable, chosen_network
from aa_gaussians.native import backend
from aa_gaussians.protocol import Protocol
from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import Checkpoint
from aa_gaussians.runs.folder import checkpoint_path
from aa_gaussians.studio.datamanager import PhotoDataManager, PhotoDataManagerConfig
from aa_gaussians.studio.model import GaussianModel, GaussianModelConfig
from aa_gaussians.studio.report import print_scores, say
from aa_gaussians.studio.subclass import load_own_parameters
from aa_gaussians.training.corrections.exposure_guess import ExposureGuess


@dataclass
class GaussianPipelineConfig(VanillaPipelineConfig):
    """The data, the model, and the protocol that both follow."""

    _target: type = field(default_factory=lambda: GaussianPipeline)
    datamanager: PhotoDataManagerConfig = field(default_factory=PhotoDataManagerConfig)
    model: GaussianModelConfig = field(default_factory=GaussianModelConfig)
    as_published: bool = False
    """Use the paper's own recipe, filters, image pyramid and LPIPS, with nothing of ours added."""
    checkpoint_file: Suppress[Path | None] = None  # of a run that is loaded to be shown


class GaussianPipeline(VanillaPipeline):
    config: GaussianPipelineConfig
    datamanager: PhotoDataManager
    model: GaussianModel

    def __init__(
        self,
        config: GaussianPipelineConfig,
        device: torch.device | str,
        test_mode: Literal["test", "val", "inference"] = "val",
        world_size: int = 1,
        start: Checkpoint | None = None,
        **_: Any,
    ) -> None:
        Pipeline.__init__(self)
        self.config, self.test_mode, self.world_size = config, test_mode, world_size
        if start is None and config.checkpoint_file:  # before nerfstudio loads it, unchecked
            start = checkpoint.read(config.checkpoint_file)
        self.start = start
        self.protocol = start.protocol if start else Protocol.of(config.as_published)
        device = torch.device(device)
        if device.type == "cuda" and backend.default_device().type != "cuda":
            device = torch.device("cpu")  # nerfstudio asks only whether torch can use the GPU
        self.datamanager = config.datamanager.setup(
            device=device, test_mode=test_mode, protocol=self.protocol
        )
        if start:
            self.datamanager.follow(StoredCapture.of(start.state))
            views = len(start.state["cameras"]["sizes"])
        else:  # only training may need the dataset
            views = len(self.datamanager.train_views) if test_mode == "val" else 0
        self._model = config.model.setup(
            scene_box=SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3])),
            num_train_data=views,
            device=device,
            protocol=self.protocol,
        ).to(device)

    def load_pipeline(self, loaded_state: dict[str, Any], step: int) -> None:
        """Show the checkpoint of that step, from the file where it is known, as that is checked."""
        stored = self.start
        if stored is None:
            stored = Checkpoint.of(loaded_state, Path(f"The checkpoint of step {step}"))
        elif stored.step != step:
            stored = checkpoint.read(checkpoint_path(stored.path.parent, step))
        state = stored.state
        if self.start is None:
            self.datamanager.follow(StoredCapture.of(state))
        self.model.show(stored.scene().to(self.device), state["background"])
        self.model.step = stored.step
        self.model.gains = state.get("gains")
        if "poses" in state:
            self.model.show_poses(state["poses"]["table"])
        load_own_parameters(self.model, state.get("subclass"))

    def get_param_groups(self) -> dict[str, list]:
        return self.model.get_param_groups()

    def get_training_callbacks(self, training_callback_attributes: Any) -> list:
        return self.model.get_training_callbacks(training_callback_attributes)

    @cached_property
    def lpips(self) -> Lpips | None:
        """Training waits for no download, nor for the seconds that a CPU takes over each photo."""
        training, network = self.test_mode == "val", chosen_network()
        if network is None or (training and self.device.type == "cpu"):
            return None
        try:
            lpips = Lpips(network, self.device, not training, self.protocol.rescales_for_lpips)
        except LpipsUnavailable as reason:
            if not training:
                say(f"LPIPS is left out: {reason}", "yellow")
            return None
        say(f"LPIPS uses {network}. AA_GAUSSIANS_LPIPS can be vgg, alex (as in splatfacto) or off.")
        return lpips

    def scorer(self, with_lpips: bool = True) -> Scorer:
        """Scores the scene as it is now."""
        model = self.model
        return Scorer(
            model.scene(),
            tuple(model.eval_background().tolist()),
            self.datamanager.config.eval_downscales,
            self.protocol.scaled(self.datamanager.capture.scale),
            model.eval_subpixels(),
            self.lpips if with_lpips else None,
            model.config.color_corrected_metrics,
            ExposureGuess(model.gains) if model.gains else None,
        )

    def get_eval_image_metrics_and_images(
        self, step: int
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The first eval view: always the same one, so that its curve shows progress."""
        scored = list(self.scorer().score(self.datamanager.eval_views[0]))
        metrics = summarise([{each.level: each.scores for each in scored}], with_std=False)
        return metrics, {f"img_d{each.level}": each.side_by_side() for each in scored}

    def get_average_eval_image_metrics(
        self, step: int | None = None, output_path: Path | None = None, get_std: bool = False
    ) -> dict[str, float]:
        """ns-eval gives no `step`, and prints no scores itself."""
        views, levels = self.datamanager.eval_views, self.datamanager.config.eval_downscales
        if not views:
            raise CaptureError(
                f"{self.datamanager.get_datapath()} has no photos left over to score on; "
                "train with --pipeline.datamanager.hold-out-every to keep some"
            )
        if step is not None:
            return self._mean_scores(self.scorer(), output_path, get_std, quiet=True)
        # On a CPU, LPIPS takes minutes and the rest a second, so the rest is shown first.
        early = self.device.type == "cpu" and chosen_network() is not None
        scores = self._mean_scores(self.scorer(with_lpips=not early), output_path, get_std)
        print_scores(scores, levels, len(views))
        if early and self.lpips:
            scores = self._mean_scores(self.scorer(), None, get_std)
            print_scores(scores, levels, len(views))
        return scores

    def _mean_scores(
        self, scorer: Scorer, output_path: Path | None, get_std: bool, quiet: bool = False
    ) -> dict[str, float]:
        views, results, quiet = self.datamanager.eval_views, [], quiet or not CONSOLE.is_terminal
        for index, view in enumerate(track(views, "Scoring", transient=True, disable=quiet)):
            scored = list(scorer.score(view))
            results.append({each.level: each.scores for each in scored})
            for each in scored if output_path else ():
                name = f"eval_img_{index:04d}_d{each.level}.png"
                save_image(each.side_by_side().permute(2, 0, 1), Path(output_path or "", name))
        return summarise(results, get_std) | {"gaussian_count": len(self.model.scene())}
