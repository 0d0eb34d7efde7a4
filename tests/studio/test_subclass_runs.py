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
from nerfstudio.models.splatfacto import SplatfactoModel
from nerfstudio.scripts import train as ns_train
from nerfstudio.utils.eval_utils import eval_setup
from runs import GOOD, assert_same, configured, evaluate, last_state, resume, train, true_psnr

from aa_gaussians.runs.checkpoint import load_run
from aa_gaussians.studio.cameras import to_camera
from aa_gaussians.studio.config import GaussianTrainerConfig
from aa_gaussians.studio.model import GaussianModel, GaussianModelConfig
from aa_gaussians.studio.pipeline import GaussianPipelineConfig
from aa_gaussians.training.strategies import Strategy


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
    copy = train(plain, tmp_path / "copy", "mine", None, load_dir=run)
    resume(run)
    for each in (run, copy):
        assert_same(last_state(each)[1], last_state(unbroken)[1])
    model = eval_setup(copy / "config.yml")[1].model
    assert model.number.item() == pytest.approx(0.7, abs=0.1) and model.steps == 40
    assert model.config.notes == Path("elsewhere") and evaluate(run)["psnr"] > 15


def test_it_continues_a_plain_run_but_is_not_continued_as_one(plain, plain_run, tmp_path):
    mine = train(plain, tmp_path, "mine", 203, load_dir=plain_run)
    assert eval_setup(mine / "config.yml")[1].model.steps == 3
    with pytest.raises(SystemExit, match="Load it with the method that trained it"):
        train(plain, tmp_path, steps=206, load_dir=mine)


def train_with(model, data, output, **flags):
    config = configured(data, output, **flags)
    config.pipeline.model._target = model
    ns_train.main(config)
    return config.get_base_dir()


class WithSplatfactosHooks(GaussianModel):
    """nerfstudio's own code for the loss, unchanged, which is what its subclasses copy."""

    get_metrics_dict = SplatfactoModel.get_metrics_dict
    get_loss_dict = SplatfactoModel.get_loss_dict


def test_splatfactos_own_loss_trains_a_scene(plain, tmp_path):
    run = train_with(WithSplatfactosHooks, plain, tmp_path, model__use_scale_regularization=True)
    assert true_psnr(run) > GOOD - 1


class Probe(GaussianModel):
    seen = ()

    def get_outputs(self, camera):
        return super().get_outputs(camera) | {"camera": camera}

    def get_loss_dict(self, outputs, batch, metrics_dict=None):
        Probe.seen += ((self.step, self.num_train_data, outputs, batch, metrics_dict),)
        return super().get_loss_dict(outputs, batch, metrics_dict)


def test_the_hooks_are_given_what_splatfactos_are(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(Probe, "seen", ())
    run = train_with(Probe, plain, tmp_path, steps=18)
    steps, counts, outputs, batches, metrics = zip(*Probe.seen, strict=True)
    assert steps == tuple(range(18)) and set(counts) == {18}
    assert {batch["image_idx"] for batch in batches} == set(range(18))
    for drawn, batch, scores in zip(outputs, batches, metrics, strict=True):
        index = drawn["camera"].metadata["cam_idx"]
        camera, stored = to_camera(drawn["camera"]), load_run(run).cameras[batch["image_idx"]]
        assert index == batch["image_idx"] and torch.equal(camera.K, stored.K)
        torch.testing.assert_close(camera.viewmat, stored.viewmat)
        assert drawn["depth"].shape == drawn["accumulation"].shape == (48, 48, 1)
        error = (drawn["rgb"] - batch["image"]).square().mean()
        assert scores["psnr"].item() == pytest.approx(-10 * error.log10().item(), abs=1e-3)
    model = eval_setup(run / "config.yml")[1].model
    assert (model.step, model.num_train_data) == (17, 18)


class Pulled(GaussianModel):
    """Its loss is one mean, which `choose` picks."""

    def get_loss_dict(self, outputs, batch, metrics_dict=None):
        value = outputs[self.choose] if self.choose in outputs else self.gauss_params[self.choose]
        mean = value[value > 0].mean() if self.choose == "depth" else value.mean()  # 0 is empty
        Pulled.means_seen.setdefault(batch["image_idx"], []).append(mean.item())
        return {"mine": mean}


@pytest.mark.parametrize(
    "name", ["rgb", "accumulation", "depth", "means", "scales", "quats", "opacities", "features_dc"]
)
def test_a_loss_lowers_what_it_is_taken_of(name, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(Pulled, "choose", name, raising=False)
    monkeypatch.setattr(Pulled, "means_seen", {}, raising=False)
    train_with(Pulled, plain, tmp_path, steps=36, model__densify=False)
    assert len(Pulled.means_seen) == 18
    assert all(second < first for first, second in Pulled.means_seen.values())


class AddsTen(Strategy):
    """A user's densification, with state of its own."""

    rounds = 0

    def densify(self, parameters, moment):
        self.rounds += 1
        busiest = parameters.statistics[:, 1].topk(10).indices
        copies = torch.ones(len(parameters), dtype=torch.long).index_fill(0, busiest, 2)
        grown, rows, _ = parameters.repeated(copies)
        grown.move(rows, torch.randn(len(rows), 3, generator=moment.generator))
        grown.statistics.zero_()
        return grown

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class WithOwnStrategy(GaussianModel):
    def get_strategy(self):
        return AddsTen()


def test_a_strategy_is_one_class_of_the_users_and_resumes(plain, after_step, tmp_path):
    start = load_run(train(plain, tmp_path / "fixed", steps=1, model__densify=False)).scene
    unbroken = train_with(WithOwnStrategy, plain, tmp_path / "unbroken", steps=100)
    rounds = last_state(unbroken)[1]["fitter"]["strategy"]["rounds"]
    assert rounds > 3 and len(load_run(unbroken).scene) == len(start) + 10 * rounds
    after_step(20, lambda loop: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train_with(WithOwnStrategy, plain, tmp_path, steps=100)
    resume(run := tmp_path / "plain/mip-splatting/run")
    assert_same(last_state(run)[1], last_state(unbroken)[1])
