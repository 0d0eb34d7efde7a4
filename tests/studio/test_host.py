"""What the modules in studio/compat rely on in nerfstudio, one test for each."""

import gc
import pickle
import site
import sys
import warnings
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import pytest
import runs
import yaml
from nerfstudio.configs import external_methods
from nerfstudio.plugins import registry
from nerfstudio.scripts import train as ns_train
from nerfstudio.scripts.viewer import run_viewer
from nerfstudio.utils.eval_utils import eval_setup

from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.studio import compat
from aa_gaussians.studio.compat import HostChanged, auto_device
from aa_gaussians.studio.compat.frozen_imports import freeze_imports
from aa_gaussians.studio.compat.plain_errors import print_input_faults_plainly
from aa_gaussians.studio.launch import Launcher
from aa_gaussians.studio.resume import request_of


def test_a_config_learns_its_file_from_the_loaders_that_we_know(plain_run):
    config = eval_setup(plain_run / "config.yml")[0]
    assert config.folder == plain_run and config.load_step == runs.STEPS - 1
    config.viewer.make_share_url = True
    for copied in (deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert copied.viewer.make_share_url  # as a load would have reset it

    text = (plain_run / "config.yml").read_text()
    assert yaml.load(text, yaml.Loader).get_base_dir() == plain_run
    for module in ("nerfstudio.utils.eval_utils", "nerfstudio.another"):
        names = {"__name__": module, "yaml": yaml}
        exec("def eval_setup(renamed): yaml.load(renamed, yaml.Loader)", names)
        with pytest.raises(HostChanged):
            names["eval_setup"](text)


@pytest.fixture
def launches(monkeypatch):
    """What ns-train launches, in place of training."""
    requests = []
    monkeypatch.setattr(Launcher, "train", lambda self: requests.append(request_of(self.config)))
    return requests


def test_ns_train_launches_one_process_which_knows_of_the_others(launches):
    runs.typed("mip-splatting --machine.num-devices 3 --machine.num-machines 2")
    (request,) = launches
    assert (request.config.machine.num_devices, request.config.machine.num_machines) == (3, 2)
    with pytest.raises(HostChanged):
        Launcher(request.config, world_size=6)


def test_typed_flags_are_known_in_each_spelling_and_only_on_the_command_line(launches, monkeypatch):
    runs.typed("mip-splatting --machine.seed=42 --max_num_iterations 30000 colmap --scene-scale 1")
    parser = "--pipeline.datamanager.dataparser"
    expected = {"--machine.seed", "--max-num-iterations", parser, f"{parser}.scene-scale"}
    assert launches[0].given == {"--timestamp", *expected}  # which ns-train fills in
    monkeypatch.setattr(sys, "argv", ["a-program", "--machine.seed", "42"])
    ns_train.main(launches[0].config.of_the_bare_command())
    assert launches[1].given == {"--timestamp"}


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        ([], "127.0.0.1"),
        (["--viewer.relative-log-filename", "0.0.0.0"], "127.0.0.1"),
        (["--viewer.websocket-host=0.0.0.0"], "0.0.0.0"),
        (["--viewer.websocket-host", "127.0.0.2"], "127.0.0.2"),
    ],
)
def test_ns_viewer_would_listen_on_loopback_unless_told(flags, host, plain_run, monkeypatch):
    monkeypatch.setattr(run_viewer, "_start_viewer", start := MagicMock())
    monkeypatch.setattr(sys, "argv", ["ns-viewer", f"--load-config={plain_run}/config.yml", *flags])
    run_viewer.entrypoint()
    assert start.call_args.args[0].viewer.websocket_host == host


def test_the_main_branchs_list_of_devices_takes_auto(monkeypatch):
    module = ModuleType("nerfstudio.utils.available_devices")
    module.get_available_devices = lambda: ["cpu"]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(ns_train, "get_available_devices", None, raising=False)
    monkeypatch.setattr(auto_device, "find_spec", lambda name: True)
    auto_device.accept_auto()
    assert module.get_available_devices() == ns_train.get_available_devices() == ["cpu", "auto"]


def test_external_methods_are_listed_without_a_stack_and_still_offered(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(external_methods, "inspect", None)
        assert len(external_methods.get_external_methods()[0]) > 10
    method = external_methods.ExternalMethod("How to install it", [])
    with pytest.raises(SystemExit):
        external_methods.ExternalMethodDummyTrainerConfig("name", method)
    assert "How to install it" in capsys.readouterr().out


def test_imports_are_frozen_only_as_nerfstudio_loads_the_plugin(monkeypatch):
    monkeypatch.setattr(gc, "freeze", freeze := MagicMock())
    freeze_imports()
    assert not freeze.called
    monkeypatch.delitem(sys.modules, "aa_gaussians.studio.specs")
    assert "mip-splatting" in registry.discover_methods()[0] and freeze.call_count == 1


def test_faults_of_the_input_are_printed_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", stock := MagicMock())
    print_input_faults_plainly.__wrapped__()
    for error in (CheckpointError("it is damaged"), KeyError("a bug")):
        sys.excepthook(type(error), error, None)
    assert capsys.readouterr().err == "Error: it is damaged\n" and stock.call_count == 1


@pytest.mark.parametrize(("program", "shown"), [("bin/ns-train", 1), ("mine.py", 3)])
def test_only_nerfstudios_commands_lose_its_warnings_about_torch(program, shown, monkeypatch):
    monkeypatch.setattr(sys, "argv", [program])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        site.addpackage(str(Path(compat.__file__).parent), "aa-gaussians.pth", set())
        for subject in ("torch.jit.script", "torch.cuda.amp.custom_fwd(args...)", "torch.other"):
            warnings.warn(f"`{subject}` is deprecated.", FutureWarning, stacklevel=1)
    assert len(caught) == shown
