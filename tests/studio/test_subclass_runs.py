"""A user's subclass of our model and config, registered as a method of their own."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig
from nerfstudio.utils.eval_utils import eval_setup
from runs import assert_same, evaluate, last_state, resume, train

from aa_gaussians.studio.config import GaussianTrainerConfig
from aa_gaussians.studio.model import GaussianModel, GaussianModelConfig
from aa_gaussians.studio.pipeline import GaussianPipelineConfig


@dataclass
class MyModelConfig(GaussianModelConfig):
    _target: type = field(default_factory=lambda: MyModel)
    goal: float = 0.0
    notes: Path = Path("notes")


class MyModel(GaussianModel):
    """Learns one number, and counts its steps."""

    def populate_modules(self):
        super().populate_modules()
        self.number = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("steps", torch.tensor(0))

    def get_param_groups(self):
        return {"number": [self.number]}

    def get_loss_dict(self, outputs, batch, metrics_dict=None):
        losses = super().get_loss_dict(outputs, batch, metrics_dict)
        return losses | {"number": (self.number - self.config.goal).square()}

    def get_training_callbacks(self, attributes):
        where = [TrainingCallbackLocation.AFTER_TRAIN_ITERATION]
        return [TrainingCallback(where, lambda step: self.steps.add_(1))]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    optimizer = AdamOptimizerConfig(lr=0.1)
    scheduler = ExponentialDecaySchedulerConfig(lr_final=0.01, max_steps=40)
    config = GaussianTrainerConfig(
        method_name="mine",
        pipeline=GaussianPipelineConfig(model=MyModelConfig()),
        optimizers={"number": {"optimizer": optimizer, "scheduler": scheduler}},
    )
    monkeypatch.setitem(all_methods, "mine", config)


def test_it_trains_resumes_and_is_scored_with_its_own_state(plain, after_step, tmp_path):
    flags = {"model__goal": 0.7, "model__notes": Path("elsewhere")}
    unbroken = train(plain, tmp_path / "unbroken", "mine", 40, **flags)
    after_step(9, lambda loop: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(plain, tmp_path, "mine", 40, **flags)
    run = tmp_path / "plain/mine/run"
    copy = train(plain, tmp_path / "copy", "mine", None, {}, load_dir=run)
    resume(run)
    for each in (run, copy):
        assert_same(last_state(each)[1], last_state(unbroken)[1])
    model = eval_setup(copy / "config.yml")[1].model
    assert model.number.item() == pytest.approx(0.7, abs=0.1) and model.steps == 40
    assert model.config.notes == Path("elsewhere") and evaluate(run)["psnr"] > 15


def test_it_continues_a_plain_run_but_is_not_continued_as_one(plain, plain_run, tmp_path):
    mine = train(plain, tmp_path, "mine", 203, {}, load_dir=plain_run)
    assert eval_setup(mine / "config.yml")[1].model.steps == 3
    with pytest.raises(SystemExit, match="Load it with the method that trained it"):
        train(plain, tmp_path, steps=206, recipe={}, load_dir=mine)
