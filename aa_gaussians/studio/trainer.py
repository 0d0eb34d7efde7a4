"""The training loop. Between its reports, a step costs the host a lock and a few look-ups."""

from __future__ import annotations

import json
import math
import shlex
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils import writer
from nerfstudio.utils.writer import EventName
from torch import Tensor

from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.native import backend
from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import CheckpointError
from aa_gaussians.studio.fit import Fit
from aa_gaussians.studio.pipeline import GaussianPipeline
from aa_gaussians.studio.report import TrainingProgress, print_scores, say
from aa_gaussians.training.distributed import Ranks

if TYPE_CHECKING:
    from aa_gaussians.studio.config import GaussianTrainerConfig

_SECONDS_PER_SAVE = 120.0
_STEPS_PER_VOTE = 10
"""How often ranks agree on whether to stop or save. A rank on its own looks at every step."""


class GaussianTrainer(Trainer):
    config: GaussianTrainerConfig
    pipeline: GaussianPipeline
    viewer_state: Any  # nerfstudio's viewer, its legacy one, or None

    def __init__(self, config: GaussianTrainerConfig, device: torch.device, ranks: Ranks) -> None:
        with warnings.catch_warnings():  # about a gradient scaler, which this trainer never uses
            warnings.simplefilter("ignore", FutureWarning)
            super().__init__(config, device.index or 0, ranks.count)
        self.device, self.ranks = str(device), ranks
        self.stop_training = False
        self.stopped_by: int | None = None  # a signal's number
        self._leads = ranks.rank == 0
        self._saved: Path | None = None

    def _load_checkpoint(self) -> None:
        """The hook of `setup` at which the run starts or resumes."""
        config = self.config
        self.fit = Fit(self.pipeline, config.max_num_iterations, config.machine.seed, self.ranks)
        if path := config.checkpoint_to_resume():
            self.fit.load_state_dict(checkpoint.read(path)[1])
            self._saved = path
        self._require_identical_ranks("Give each the same data, flags and checkpoint.")
        if self._leads:
            self._introduce()

    def _check_viewer_warnings(self) -> None:
        """nerfstudio's note that nothing is scored without a logger does not hold here."""

    def _introduce(self) -> None:
        data, fit = self.pipeline.datamanager, self.fit
        capture, ranks = data.capture, self.ranks.count
        processes = f", in each of {ranks} processes" if ranks > 1 else ""
        say(f"Device: {backend.describe(torch.device(self.device))}{processes}")
        first = data.train_views[0].camera
        say(
            f"Data: {len(capture.train)} photos to train on and {len(capture.evaluation)} to score,"
            f" the first at {first.width}x{first.height}; {fit.seed_point_count:,} seed points"
        )
        if capture.missing:
            count, example = len(capture.missing), capture.missing[0]
            say(f"Skipped {count} listed frames that are missing, such as {example}", "yellow")
        if fit.images.capacity < len(data.train_views):
            say(
                f"Caching {fit.images.capacity} of {len(data.train_views)} views "
                f"({fit.images.total_bytes / 1e9:.1f} GB in all); the rest are decoded as needed"
            )
        if self._saved:
            say(f"Resuming {self._saved}: {fit.fitter.steps_done} of {fit.total_steps} steps done")
        for line in getattr(self.viewer_state, "viewer_info", ()):
            say(line, "bold green")

    def train(self) -> None:
        with self._stopping_on_signals():
            try:
                if self._leads:
                    transforms = self.base_dir / "dataparser_transforms.json"
                    outputs = self.pipeline.datamanager.train_dataparser_outputs
                    outputs.save_dataparser_transform(transforms)
                    self._show_cameras()
                self._run_steps()
                self.save_checkpoint()
            finally:
                self.fit.images.close()
        if self._leads:
            self._finish()

    def _show_cameras(self) -> None:
        if self.viewer_state is not None:
            data = self.pipeline.datamanager
            thumbnails = data.dataset_of(data.capture.train, self.fit.thumbnail)
            self.viewer_state.init_scene(thumbnails, self.training_state)

    def _run_steps(self) -> None:
        config, fit, fitter = self.config, self.fit, self.fit.fitter
        losses: list[Tensor] = []
        pixels, busy, last_save = 0, 0.0, time.monotonic()
        shown = self._leads and config.show_progress
        with TrainingProgress(fitter.steps_done, fit.total_steps, shown) as progress:
            while fitter.steps_done < fit.total_steps:
                while self.training_state == "paused" and not self.stop_training:
                    time.sleep(0.01)
                start = time.perf_counter()
                loss, pixels = self._step()
                losses.append(loss)
                done = fitter.steps_done
                self.step = done - 1
                reports = _is_due(done, config.logging.steps_per_log) or done == fit.total_steps
                values = torch.stack(losses).tolist() if reports else []  # waits for the device
                busy += time.perf_counter() - start
                if values:
                    self._report(progress, values, busy / len(values), pixels)
                    losses, busy = [], 0.0
                if self.viewer_state is not None:
                    self._serve_viewer(pixels)
                if self._leads and done < fit.total_steps:
                    self._evaluate(done)

                stop, save = self._decide(done, time.monotonic() - last_save)
                if stop:
                    return
                if save and done < fit.total_steps:
                    self._save_or_warn()
                    last_save = time.monotonic()

    def _decide(self, done: int, unsaved_seconds: float) -> tuple[bool, bool]:
        """Whether to stop and whether to save, the same on every rank."""
        stop, overdue = self.stop_training, unsaved_seconds > _SECONDS_PER_SAVE
        if self.ranks.count > 1:
            votes = done % _STEPS_PER_VOTE == 0
            stop, overdue = self.ranks.any(stop, overdue) if votes else (False, False)
        interval = self.config.steps_per_save
        return stop, overdue if interval is None else _is_due(done, interval)

    def _step(self) -> tuple[Tensor, int]:
        try:
            with self.train_lock:
                return self.fit.step()
        except CaptureError:  # an unreadable photo: the step had not begun, so the state is whole
            if self.ranks.count == 1 and self.fit.fitter.steps_done:
                self._save_or_warn()
            raise

    def _serve_viewer(self, pixels: int) -> None:
        if getattr(self.viewer_state, "render_statemachines", True):
            time.sleep(1e-4)  # locks are not fair: without a gap, a waiting frame never gets it
        try:
            self.viewer_state.update_scene(self.step, pixels)
        except Exception as error:  # it races with browsers that come and go
            say(f"The viewer missed an update ({error!r}). Training goes on.", "yellow")

    def _report(
        self, progress: TrainingProgress, losses: list[float], seconds: float, pixels: int
    ) -> None:
        finite = [loss for loss in losses if math.isfinite(loss)]
        if len(finite) < len(losses):
            count = len(losses) - len(finite)
            say(f"The loss was not finite in {count} of the steps up to {self.step}", "yellow")
        if not self._leads:
            return
        loss, count = sum(finite) / len(finite) if finite else math.nan, len(self.fit.fitter)
        progress.update(self.step + 1, loss, count, seconds)
        writer.put_time(EventName.ITER_TRAIN_TIME, seconds, self.step, update_eta=True)
        writer.put_time(EventName.TRAIN_RAYS_PER_SEC, pixels / seconds, self.step)
        writer.put_scalar("Train Loss", loss, self.step)
        writer.put_dict("Train Metrics Dict", {"gaussian_count": count}, self.step)
        if self.device != "cpu":
            writer.put_scalar(
                "GPU Memory (MB)", torch.cuda.max_memory_allocated() / 2**20, self.step
            )
        writer.write_out_storage()

    def _evaluate(self, done: int) -> None:
        config = self.config
        one = _is_due(done, config.steps_per_eval_image)
        every = _is_due(done, config.steps_per_eval_all_images)
        if not ((one or every) and config.has_logger() and self.pipeline.datamanager.eval_views):
            return
        with self.train_lock:
            if one:
                scores, images = self.pipeline.get_eval_image_metrics_and_images(self.step)
                writer.put_dict("Eval Images Metrics", scores, self.step)
                for name, image in images.items():
                    writer.put_image(f"Eval Images/{name}", image, self.step)
            if every:
                self._score_all()
        writer.write_out_storage()

    def _score_all(self) -> dict[str, float]:
        scores = self.pipeline.get_average_eval_image_metrics(step=self.step)
        writer.put_dict("Eval Images Metrics Dict (all images)", scores, self.step)
        return scores

    def _save_or_warn(self) -> None:
        try:
            self.save_checkpoint()
        except CheckpointError as error:  # the disk may have room again by the next one
            kept = f" {self._saved} is intact." if self._saved else ""
            say(f"{error}. Training goes on.{kept}", "yellow")

    def save_checkpoint(self, step: int | None = None) -> None:
        """Save the state after the last step. Every rank calls this, and the first one writes."""
        fitter = self.fit.fitter
        with self.train_lock:
            if not len(fitter) or not fitter.finite():
                self._contain_non_finite()
            self._require_identical_ranks("The state was not saved.")
            state = self.fit.state_dict() | {"settings": self.config.settings()}
        if self._leads:
            keep = not self.config.save_only_latest_checkpoint
            self._saved = checkpoint.write(self.checkpoint_dir, fitter.steps_done - 1, state, keep)

    def _contain_non_finite(self) -> None:
        fitter = self.fit.fitter
        dropped = fitter.drop_non_finite()
        if dropped >= len(fitter):
            kept = f"; {self._saved} holds the last good state" if self._saved else ""
            raise FloatingPointError(
                f"Most Gaussians are gone or not finite at step {self.step}{kept}"
            )
        say(f"Removed {dropped} Gaussians with non-finite values at step {self.step}", "yellow")

    def _require_identical_ranks(self, advice: str) -> None:
        if self.ranks.count > 1:
            scene = self.fit.fitter.scene()
            position = torch.tensor([self.fit.fitter.steps_done, self.fit.total_steps]).int()
            if not self.ranks.identical([position, *scene.tensors().values()]):
                raise RuntimeError(f"The ranks hold different Gaussians. {advice}")

    def _finish(self) -> None:
        done, data = self.fit.fitter.steps_done, self.pipeline.datamanager
        config_file = self.base_dir / "config.yml"
        if done < self.fit.total_steps:
            say(f"Stopped after {done} steps and saved {self._saved}. To go on:")
            say(f"ns-train {self.config.method_name} --load-config {shlex.quote(str(config_file))}")
            return
        self.training_state, self.step = "completed", done - 1
        if data.eval_views:
            with self.train_lock:
                scores = self._score_all()
            writer.write_out_storage()
            (self.base_dir / "scores.json").write_text(json.dumps(scores, indent=2))
            print_scores(scores, data.config.eval_downscales, len(data.eval_views))
        for each in writer.EVENT_WRITERS:
            if isinstance(each, writer.TensorboardWriter):
                each.tb_writer.flush()
        say(f"Training finished. Config file: {config_file}", "bold green")
        if not self.config.viewer.quit_on_train_completion:
            self._train_complete_viewer()

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM lets the step end and saves; Ctrl-C again does not wait."""

        def stop(number: int, _: object) -> None:
            self.stop_training, self.stopped_by = True, number
            signal.signal(signal.SIGINT, signal.default_int_handler)

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _is_due(steps_done: int, interval: int) -> bool:
    return interval > 0 and steps_done % interval == 0
