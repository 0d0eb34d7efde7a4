"""A run is its folder, has one writer, and resumes with its own settings and the flags given."""

import random
import shutil
import signal
from pathlib import Path

import captures
import pytest
import torch
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image
from runs import assert_same, evaluate, last_state, resume, train, typed

from aa_gaussians.runs import checkpoint
from aa_gaussians.runs.checkpoint import load_run
from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.runs.folder import claimed, find_checkpoint, relocated
from aa_gaussians.runs.schema import SCHEMA, Maybe

RUN = Path("outputs/capture/mip-splatting/t")
QUIET = "--vis tensorboard --machine.device-type cpu"
START = f"mip-splatting {QUIET} --max-num-iterations 20 --pipeline.model.max-gaussians 4000"
PARSER = "colmap --data capture --masks-path hidden"
IN_PLACE = f"mip-splatting --load-config {RUN}/config.yml"
AS_NEW = f"mip-splatting {QUIET} --timestamp u --load-dir {RUN}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project with a COLMAP capture, masks that only a flag finds, and a run stopped halfway."""
    project = tmp_path_factory.mktemp("project")
    data = captures.write_colmap(project / "capture", captures.shots(), ".bin")
    (data / "hidden").mkdir()
    mask = Image.new("L", (captures.SIZE,) * 2, 255)
    mask.paste(0, (16, 16, 32, 32))
    for photo in (data / "images").iterdir():
        mask.save(data / "hidden" / photo.name)

    def stop_halfway(trainer, done):
        trainer._request_stop(signal.SIGINT)
        return done == 10, False

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        typed(f"{START} --timestamp unbroken {PARSER}")
        patch.setattr("aa_gaussians.studio.trainer.GaussianTrainer._decide", stop_halfway)
        with pytest.raises(SystemExit):
            typed(f"{START} --timestamp t {PARSER}")
    return project


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    """The working directory is a copy of the project. The original must not be touched."""
    before = _contents(original)
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    yield Path.cwd()
    assert _contents(original) == before


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_ends_as_unbroken(run):
    assert_same(last_state(run)[1], last_state(RUN.with_name("unbroken"))[1])


@pytest.mark.parametrize("place", [RUN, RUN.with_name("renamed"), Path("../far/away")])
def test_a_copied_renamed_or_moved_run_resumes_and_scores_itself(place, copy, original):
    place.parent.mkdir(parents=True, exist_ok=True)
    RUN.rename(place)
    (place / "nerfstudio_models/.DS_Store").touch()
    halfway = evaluate(place)["psnr"]
    resume(place)
    assert_ends_as_unbroken(place)
    assert evaluate(place)["psnr"] > halfway and (place == RUN or not RUN.exists())
    config, _, loaded, _ = eval_setup(place / "config.yml")
    assert config.get_base_dir() == place.resolve() and loaded.is_relative_to(place.resolve())
    went_along = place.parent == RUN.parent
    assert load_run(place).data == (copy if went_along else original) / "capture"


def test_a_run_that_has_lost_its_checkpoint_says_so(copy, capsys):
    find_checkpoint(RUN).unlink()
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        evaluate(RUN)
    resume(RUN)
    assert "holds no checkpoint, so training starts at step 0" in capsys.readouterr().out
    assert_ends_as_unbroken(RUN)


def test_a_dataset_is_found_after_its_project_has_moved(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    (new / "data/room").mkdir(parents=True)
    for data in (Path("data/room"), old / "data/room"):
        assert relocated(data, old, RUN, new / "outputs/a/b/c") == new / "data/room"
    assert relocated(Path("."), old, RUN, new / RUN) == new
    old.mkdir()
    assert relocated(Path("."), old, RUN, new / RUN) == old


def test_a_moved_dataset_is_named_and_data_points_the_run_to_it(copy, capsys):
    resume(RUN)
    Path("capture").rename("moved")
    with pytest.raises(ValueError, match="capture does not exist"):
        evaluate(RUN)
    remedy = capsys.readouterr().out.split("where it is:\nns-train ")[1].splitlines()[0]
    with pytest.raises(SystemExit, match=r"capture does not exist.*--data"):
        resume(RUN)
    typed(remedy.replace("NEW_PLACE", "moved"))
    assert evaluate(RUN)["psnr"] > 10


@pytest.mark.parametrize("flags", ["--data capture", "", "colmap --data capture"])
def test_a_resume_keeps_the_parser_and_its_masks(flags, copy):
    typed(f"{AS_NEW} {flags}")
    assert_ends_as_unbroken(RUN.with_name("u"))
    assert load_run(RUN).step == 9


def test_a_checkpoint_on_its_own_keeps_them_too(copy):
    shutil.copy(find_checkpoint(RUN), "alone.ckpt")
    typed(f"mip-splatting {QUIET} --timestamp u --load-checkpoint alone.ckpt --data capture")
    assert_ends_as_unbroken(RUN.with_name("u"))


def test_a_parsers_flag_that_chooses_pixels_is_used(copy):
    typed(f"{AS_NEW} colmap --downscale-factor 2")
    assert load_run(RUN.with_name("u")).cameras[0].width == captures.SIZE // 2
    shutil.copytree("capture/hidden", "capture/others")
    typed(f"{IN_PLACE} colmap --masks-path others")
    photo = eval_setup(RUN / "config.yml")[1].datamanager.capture.train[0]
    assert photo.mask_path.parent.name == "others"


def test_flags_beside_load_config_are_used_and_kept(copy, after_step):
    after_step(15, lambda loop: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        typed(f"{IN_PLACE} --pipeline.model.max-gaussians 300 --max-num-iterations=30")
    resume(RUN)
    assert load_run(RUN).step == 29 and len(load_run(RUN).scene) <= 300


def test_a_flag_is_used_even_if_it_has_its_default_value(copy, after_step):
    after_step(21, lambda loop: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        typed(f"{AS_NEW} --max_num_iterations 30000")
    assert last_state(RUN.with_name("u"))[1]["settings"]["--max-num-iterations"] == 30_000


def test_load_config_with_another_timestamp_makes_a_new_run(copy):
    typed(f"{IN_PLACE} --timestamp u")
    assert_ends_as_unbroken(RUN.with_name("u"))
    assert load_run(RUN).step == 9


def test_a_run_resumed_from_a_chosen_step_is_scored_and_can_be_started_again(copy):
    for _ in range(2):
        typed(f"{AS_NEW} --load-step 9")
    assert evaluate(RUN.with_name("u"))["psnr"] == evaluate(RUN.with_name("unbroken"))["psnr"]


FINISHED = IN_PLACE.replace("/t/", "/unbroken/")
REFUSED = {
    f"aaa-gaussians --load-dir {RUN}": "trained as mip, and aaa-gaussians trains aaa",
    f"aaa-gaussians --load-config {RUN}/config.yml": "is a run of mip-splatting",
    f"{IN_PLACE} --machine.seed 1": "--machine.seed 42, and cannot be resumed with 1",
    f"{IN_PLACE} colmap --scale-factor 2": "with --scale-factor 1.0, and cannot",
    f"{AS_NEW} nerfstudio-data --data capture": "with the parser .*Colmap",
    f"{AS_NEW} --max-num-iterations 5": "counts the whole run, which has done 10",
    f"{AS_NEW} --pipeline.datamanager.find-masks False": "find-masks True, and cannot",
    f"{AS_NEW} --pipeline.model.stereo-seeds False": "decided when a run begins",
    f"{AS_NEW} --pipeline.model.find-sky False": "decided when a run begins",
    f"{AS_NEW} --pipeline.model.depth-weight 1": "began without depth maps",
    f"{AS_NEW} --load-step 3": "no checkpoint of step 3, only of 9",
    f"{FINISHED} --pipeline.model.max-gaussians 9": "max-gaussians would train nothing",
    f"{FINISHED} --load-dir {RUN}": "already holds a run, that did not start from",
    f"{START} --timestamp t --data capture": "already holds a run, with the parser",
    "mip-splatting --data capture --load-step 9": "--load-step needs",
    "mip-splatting --data nowhere": "nowhere does not exist",
}


def test_a_flag_that_cannot_be_used_is_refused_and_nothing_is_written(copy):
    before, folders = _contents(copy), set(copy.rglob("*/"))
    for line, message in REFUSED.items():
        with pytest.raises(SystemExit, match=message):
            typed(line)
    assert _contents(copy) == before and set(copy.rglob("*/")) == folders


def test_a_run_has_one_writer(copy):
    with claimed(RUN, RUN / "nerfstudio_models"), pytest.raises(SystemExit, match="Another proc"):
        resume(RUN)
    assert load_run(RUN).step == 9


def test_a_saved_config_does_not_open_the_viewer_to_others(copy):
    file = RUN / "config.yml"
    text = file.read_text().replace("127.0.0.1", "0.0.0.0")
    file.write_text(text.replace("make_share_url: false", "make_share_url: true"))
    viewer = eval_setup(file)[0].viewer
    assert (viewer.websocket_host, viewer.make_share_url) == ("127.0.0.1", False)


@pytest.mark.parametrize("cut", [False, True])
def test_every_command_refuses_a_damaged_checkpoint(cut, copy):
    path = find_checkpoint(RUN)
    data = path.read_bytes()
    path.write_bytes(data[:24576] if cut else data[:8192] + bytes(16384) + data[24576:])
    for command in (evaluate, load_run, resume):
        with pytest.raises((CheckpointError, SystemExit), match=r"009.ckpt .* damaged"):
            command(RUN)


def test_no_changed_byte_of_a_released_checkpoint_changes_what_is_read(tmp_path):
    good = find_checkpoint(Path(__file__).with_name("stored") / "format-1")
    data, state, chance = good.read_bytes(), checkpoint.read(good).state, random.Random(0)
    places = [*chance.sample(range(len(data)), 100), *chance.sample(range(-1500, 0), 200)]
    for index, place in enumerate(places):  # the archive's directory is at its end
        changed = bytearray(data)
        changed[place] ^= 1 << chance.randrange(8)
        (path := tmp_path / f"{index}.ckpt").write_bytes(changed)
        try:
            assert_same(checkpoint.read(path).state, state)
        except CheckpointError as error:
            assert str(path) in str(error)


def test_a_checkpoint_holds_just_what_its_schema_describes(plain, tmp_path):
    def undescribed(value, schema):
        schema = schema.schema if isinstance(schema, Maybe) else schema
        for key in value if isinstance(schema, dict) and value else ():
            yield from undescribed(value[key], schema[key]) if key in schema else [key]

    flags = {"model__camera_optimizer__mode": "SO3xR3", "model__use_bilateral_grid": True}
    step, state = last_state(train(plain, tmp_path, steps=2, **flags))
    assert not list(undescribed(state, SCHEMA))
    del state["fitter"]["parameters"]["rates"]
    torch.save({"step": step, "pipeline": state}, tmp_path / "a.ckpt")
    with pytest.raises(CheckpointError, match=r"fitter.parameters.rates is missing"):
        load_run(tmp_path / "a.ckpt")
