"""Runs the steps, and between them reports, serves the viewer, scores and saves."""

from __future__ import annotations

import json
import math
import time
import traceback
import warnings
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.engine import trainer as host
from nerfstudio.engine.callbacks import TrainingCallbackAttributes, TrainingCallbackLocation
from torch import Tensor

from aa_gaussians.atomic import replacing
from aa_gaussians.captures.listing import Note
from aa_gaussians.captures.thumbnails import thumbnail
from aa_gaussians.native import backend
from aa_gaussians.runs.checkpoint import Checkpoint
from aa_gaussians.runs.folder import SCORES
from aa_gaussians.runs.forecast import Pace
from aa_gaussians.runs.saver import Saver
from aa_gaussians.runs.schema import protocol_name
from aa_gaussians.runs.stopping import stopping_on_signals
from aa_gaussians.studio import loggers, report
from aa_gaussians.studio.loop import loop_for
from aa_gaussians.studio.pipeline import GaussianPipeline
from aa_gaussians.studio.report import TrainingProgress, say, warn
from aa_gaussians.studio.settings import flags_of, packed, settings_among
from aa_gaussians.studio.subclass import Additions
from aa_gaussians.training.distributed import Ranks

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig

_SECONDS_PER_SAVE = 120.0
_STEPS_PER_VOTE = 10
"""How often ranks agree on whether to stop or save. A rank on its own looks at every step."""


class GaussianTrainer(host.Trainer):
    config: GaussianTrainerConfig
    pipeline: GaussianPipeline
    viewer_state: Any  # nerfstudio's viewer, or None

    def __init__(
        self,
        config: GaussianTrainerConfig,
        device: torch.device,
        ranks: Ranks,
        start: Checkpoint | None = None,
    ) -> None:
        with warnings.catch_warnings(), report.hushed():
            warnings.simplefilter("ignore", FutureWarning)  # of a gradient scaler that is not used
            super().__init__(config, device.index or 0, ranks.count)
        self.device, self.ranks, self._start = str(device), ranks, start
        self.stop_training = False
        self.stopped_by: int | None = None  # a signal's number
        self._leads = ranks.rank == 0

    def setup(self, test_mode: Any = "val") -> None:
        """Nothing is written until the data has been read and the checkpoint has been accepted."""
        config, start, ranks = self.config, self._start, self.ranks
        self.pipeline = config.pipeline.setup(
            device=self.device, test_mode=test_mode, world_size=ranks.count, start=start
        )
        if self._leads:  # before the search for seeds, which takes a while in a large capture
            _tell(self.pipeline.datamanager.capture.notes)
        self.loop = loop_for(self.pipeline, config.max_num_iterations, config.machine.seed, ranks)
        self.optimizers = self.setup_optimizers()
        self.callbacks = self.pipeline.get_training_callbacks(
            TrainingCallbackAttributes(self.optimizers, self.grad_scaler, self.pipeline, self)
        )
        self._additions = Additions(self.pipeline.model, self.optimizers, self.callbacks, ranks)
        if start:
            self.loop.load_state_dict(start.state)
            self._additions.load_state_dict(start.state.get("subclass"))
        self.step = max(self.loop.fitter.steps_done - 1, 0)
        keep_older, last = not config.save_only_latest_checkpoint, start.path if start else None
        self._saver = Saver(
            self.checkpoint_dir, self.loop.fitter, self._state, ranks, warn, keep_older, last
        )
        advice = "Give each the same data, flags and checkpoint."
        self._saver.require_identical_ranks(advice, self.loop.total_steps)
        if self._leads:
            self._introduce()
            self._open_outputs()
        if start:  # a new folder must hold the run from the first
            self._saver.save()

    def _introduce(self) -> None:
        data, loop = self.pipeline.datamanager, self.loop
        ranks = self.ranks.count
        _tell(loop.notes)
        if loop.images.capacity < len(data.train_views):
            say(
                f"Caching {loop.images.capacity} of {len(data.train_views)} views "
                f"({loop.images.total_bytes / 1e9:.1f} GB in all); the rest are decoded as needed"
            )
        processes = f", in each of {ranks} processes" if ranks > 1 else ""
        say(f"Device: {backend.describe(torch.device(self.device))}{processes}")
        say(f"Run: {self.base_dir}")
        if self._start:
            done, total = loop.fitter.steps_done, loop.total_steps
            say(f"Resuming {self._start.path}: {done} of {total} steps done")
            if done == total:
                warn("No steps are left. To train on, give a larger --max-num-iterations.")

    def _open_outputs(self) -> None:
        config, data = self.config, self.pipeline.datamanager
        if config.is_viewer_enabled():
            self.viewer_state = host.ViewerState(
                config.viewer,
                log_filename=self.base_dir / config.viewer.relative_log_filename,
                datapath=data.get_datapath(),
                pipeline=self.pipeline,
                trainer=self,
                train_lock=self.train_lock,
                share=config.viewer.make_share_url,
            )
            for line in self.viewer_state.viewer_info:
                say(line, "bold green")
        config.write()
        transforms = self.base_dir / "dataparser_transforms.json"
        data.train_dataparser_outputs.save_dataparser_transform(transforms)
        if self.loop.fitter.steps_done < self.loop.total_steps:  # those of a shorter run
            (self.base_dir / SCORES).unlink(missing_ok=True)
        loggers.open_loggers(config)

    def _state(self) -> dict[str, Any]:
        return self.loop.state_dict() | {
            "settings": packed(settings_among(flags_of(self.config))),
            "protocol": protocol_name(self.pipeline.protocol),
            "command": self.config.method_name,
            "capture": self.pipeline.datamanager.capture.record(),
            "subclass": self._additions.state_dict(),
        }

    def train(self) -> None:
        with stopping_on_signals(self._request_stop):
            try:
                self._run_steps()
            except (Exception, SystemExit) as error:
                self._save_after(error)
                raise
            finally:
                self.loop.images.close()
            self.save_checkpoint()
        if self.loop.fitter.steps_done == self.loop.total_steps:
            self._finish()
        elif self._leads:
            self._explain_stop()

    def _request_stop(self, signal_number: int) -> None:
        self.stop_training, self.stopped_by = True, signal_number

    def _run_steps(self) -> None:
        config, loop, fitter = self.config, self.loop, self.loop.fitter
        self._show_cameras()
        losses: list[Tensor] = []
        pace = Pace(loop, len(self.pipeline.datamanager.train_views))
        shown = self._leads and config.show_progress
        with TrainingProgress(fitter.steps_done, loop.total_steps, shown) as progress:
            while fitter.steps_done < loop.total_steps:
                while self.training_state == "paused" and not self.stop_training:
                    time.sleep(0.01)
                self.step = fitter.steps_done
                pace.start_step()
                with self.train_lock, self._additions.around(self.step):
                    loss, pixels = loop.step()
                losses.append(loss)
                done, more = fitter.steps_done, fitter.steps_done < loop.total_steps
                reports = _is_due(done, config.logging.steps_per_log) or not more
                values = torch.stack(losses).tolist() if reports else []  # waits for the device
                pace.end_step()
                if values:
                    self._report(progress, values, pace, pixels)
                    losses = []
                self._serve_viewer(pixels)
                if self._leads and more:
                    self._evaluate(done)
                stop, save = self._decide(done)
                if stop:
                    return
                if save and more:
                    with self.train_lock:
                        self._saver.save_or_warn()

    def _decide(self, done: int) -> tuple[bool, bool]:
        """Whether to stop and whether to save, the same on every rank."""
        stop, overdue = self.stop_training, self._saver.seconds_unsaved > _SECONDS_PER_SAVE
        if self.ranks.count > 1:
            votes = done % _STEPS_PER_VOTE == 0
            stop, overdue = self.ranks.any(stop, overdue) if votes else (False, False)
        interval = self.config.steps_per_save
        return stop, overdue if interval is None else _is_due(done, interval)

    def _show_cameras(self) -> None:
        if self.viewer_state is not None:
            data, photos = self.pipeline.datamanager, self.pipeline.datamanager.capture.train
            cached = self.loop.images.capacity == len(data.train_views)  # so decoded in any case
            read = self.loop.thumbnail if cached else lambda index: thumbnail(photos[index])
            self.viewer_state.init_scene(data.dataset_of(photos, read), self.training_state)
            self._serve_viewer(1)

    def _serve_viewer(self, pixels: int) -> None:
        if self.viewer_state is not None:
            try:
                self.viewer_state.update_scene(self.step, pixels)
            except Exception as error:  # it races with browsers that come and go
                warn(f"The viewer missed an update ({error!r}). Training goes on.")

    def _report(
        self, progress: TrainingProgress, losses: list[float], pace: Pace, pixels: int
    ) -> None:
        finite = [loss for loss in losses if math.isfinite(loss)]
        if len(finite) < len(losses):
            count = len(losses) - len(finite)
            warn(f"The loss was not finite in {count} of the steps up to {self.step}")
        if self._leads:
            loss, count = sum(finite) / len(finite) if finite else math.nan, len(self.loop.fitter)
            seconds, left = pace.read()
            progress.update(self.step + 1, loss, count, seconds, left)
            metrics = {"gaussian_count": count} | self.pipeline.model.logged
            loggers.log_steps(self.step, loss, seconds, left, pixels, metrics)

    def _evaluate(self, done: int) -> None:
        config, pipeline = self.config, self.pipeline
        one = _is_due(done, config.steps_per_eval_image)
        every = _is_due(done, config.steps_per_eval_all_images)
        if (one or every) and config.has_logger() and pipeline.datamanager.eval_views:
            if one:
                with self.train_lock:
                    scored = pipeline.get_eval_image_metrics_and_images(self.step)
                loggers.log_view(self.step, *scored)
            if every:
                self._score_all()

    def _score_all(self) -> dict[str, float]:
        with self.train_lock:
            scores = self.pipeline.get_average_eval_image_metrics(step=self.step)
        loggers.log_all_views(self.step, scores)
        return scores

    def save_checkpoint(self, step: int | None = None) -> None:
        with self.train_lock:
            self._saver.save()

    def _save_after(self, error: BaseException) -> None:
        # The failed step's tensors may be what filled the GPU.
        traceback.clear_frames(error.__traceback__)
        with self.train_lock:
            if self._saver.rescue():
                self._explain_stop()

    def _explain_stop(self) -> None:
        say(f"Stopped after {self.loop.fitter.steps_done} steps and saved {self._saver.last}.")
        say("To go on:")
        report.print_how_to_resume(self.config.method_name, self.base_dir)

    def _finish(self) -> None:
        self.training_state, data = "completed", self.pipeline.datamanager
        self._additions.call(TrainingCallbackLocation.AFTER_TRAIN, self.step)
        if not self._leads:
            return
        if data.eval_views:
            scores = self._score_all()
            with replacing(self.base_dir / SCORES) as file:
                file.write(json.dumps(scores, indent=2).encode())
            report.print_scores(scores, data.config.eval_downscales, len(data.eval_views))
        loggers.close_loggers()
        report.print_next_commands(self.base_dir)
        if not self.config.viewer.quit_on_train_completion:
            self._train_complete_viewer()

    def shutdown(self) -> None:
        loggers.close_loggers()
        super().shutdown()


def _tell(notes: list[Note]) -> None:
    for note in notes:
        (warn if note.warning else say)(note.text)


def _is_due(steps_done: int, interval: int) -> bool:
    return interval > 0 and steps_done % interval == 0
