import captures
import pytest
import runs
import torch

from aa_gaussians.training.loop import TrainingLoop


@pytest.fixture(autouse=True)
def _no_downloads_and_one_thread(monkeypatch, tmp_path):
    monkeypatch.setenv("AA_GAUSSIANS_OFFLINE", "1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def after_step(monkeypatch):
    """Arranges for `action(loop)` to run once a step is done."""
    actions, step = {}, TrainingLoop.step

    def step_then_act(loop):
        result = step(loop)
        actions.pop(loop.fitter.steps_done, lambda loop: None)(loop)
        return result

    monkeypatch.setattr(TrainingLoop, "step", step_then_act)
    return actions.__setitem__


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A small capture with nothing unusual about it."""
    return captures.write_transforms(tmp_path_factory.mktemp("data") / "plain", captures.shots())


@pytest.fixture(scope="session")
def plain_run(plain, tmp_path_factory):
    return runs.train(plain, tmp_path_factory.mktemp("outputs"))
