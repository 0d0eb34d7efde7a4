import json
import sys
from unittest.mock import Mock

import captures
import huggingface_hub
import numpy as np
import pytest
import torch
import torchvision
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image
from runs import evaluate, train
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics.functional.image import (
    learned_perceptual_image_patch_similarity,
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from aa_gaussians import render
from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.evaluation.lpips import Lpips, chosen_network
from aa_gaussians.evaluation.scores import image_scores
from aa_gaussians.native.loss import reference_loss
from aa_gaussians.runs.checkpoint import load_run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty cache, and the function that would download VGG into it."""
    monkeypatch.delenv("AA_GAUSSIANS_OFFLINE")
    monkeypatch.delenv("AA_GAUSSIANS_LPIPS")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    download = Mock(side_effect=ConnectionError("no route"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


@pytest.fixture
def random_lpips(hub, monkeypatch, tmp_path):
    """Seeded random weights in place of the downloads, for us and for torchmetrics."""
    generator, networks, weights = torch.Generator().manual_seed(0), {}, {}
    for name in ("vgg16", "alexnet"):
        with torch.device("meta"):
            features = getattr(torchvision.models, name)().features
        networks[name] = features.to_empty(device="cpu")
        for values in features.parameters():
            torch.nn.init.normal_(values, std=0.03, generator=generator)
        weights[name] = features.state_dict(prefix="features.")
    save_file(weights["vgg16"], tmp_path / "vgg.safetensors")
    hub.side_effect = lambda *_, **__: tmp_path / "vgg.safetensors"
    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", lambda *_, **__: weights["alexnet"])
    theirs = "torchmetrics.functional.image.lpips._get_tv_model_features"
    monkeypatch.setattr(theirs, lambda name, _: networks[name])


@pytest.mark.parametrize("as_published", [False, True])
def test_scores_agree_with_torchmetrics_at_each_level(as_published, random_lpips, tmp_path):
    data = captures.write_blender(tmp_path / "data")
    run = train(data, tmp_path, steps=20, pipeline__as_published=as_published)
    results = evaluate(run, render_output_path=tmp_path / "pictures")
    scene = load_run(run).scene
    cameras = load_run(run).cameras[3::8]
    for level in (1, 2, 4, 8):
        expected = []
        for index, camera in enumerate(cameras):
            rgba = torch.from_numpy(np.array(Image.open(data / f"test/r_{index}.png"))).float()
            rgba = rgba.permute(2, 0, 1)[None]
            if as_published:
                rgba = torch.nn.functional.avg_pool2d(rgba, level).floor()
            truth = rgba[:, :3] / 255 * rgba[:, 3:] / 255 + 1 - rgba[:, 3:] / 255
            truth = torch.nn.functional.avg_pool2d(truth, 1 if as_published else level).clamp(0, 1)
            subpixels = 1 if as_published else "auto"
            image = render(scene, camera.scaled(1 / level), None, (1, 1, 1), subpixels).rgb
            image = image.clamp(0, 1).permute(2, 0, 1)[None]
            expected.append(
                {
                    "psnr": peak_signal_noise_ratio(image, truth, data_range=1.0),
                    "ssim": structural_similarity_index_measure(image, truth, data_range=1.0),
                }
            )
            if as_published:  # the papers' SSIM pads with zeros
                pair = (each[0].permute(1, 2, 0) for each in (image, truth))
                expected[-1]["ssim"] = 1 - reference_loss(*pair, ssim_weight=1)
            if level == 1:
                expected[-1]["lpips"] = learned_perceptual_image_patch_similarity(
                    image, truth, "vgg", normalize=not as_published
                )
        for name in expected[0]:
            mean = np.mean([float(each[name]) for each in expected])
            assert results[f"{name}_d{level}"] == pytest.approx(mean, rel=1e-3)
    assert results["psnr"] == pytest.approx(np.mean([results[f"psnr_d{n}"] for n in (1, 2, 4, 8)]))
    assert results["lpips"] == results["lpips_d1"] > 0 and "lpips_d2" not in results  # 24 px
    assert Image.open(tmp_path / "pictures/eval_img_0002_d4.png").size == (24, 12)


def test_lpips_can_be_splatfactos(random_lpips, monkeypatch):
    monkeypatch.setenv("AA_GAUSSIANS_LPIPS", "alex")
    image, truth = torch.rand(2, 40, 50, 3, generator=torch.Generator().manual_seed(0))
    pair = (each.permute(2, 0, 1)[None] for each in (image, truth))
    expected = learned_perceptual_image_patch_similarity(*pair, "alex", normalize=True)
    assert Lpips(chosen_network())(image, truth) == pytest.approx(float(expected), rel=1e-4)
    monkeypatch.setenv("AA_GAUSSIANS_LPIPS", "resnet")
    with pytest.raises(ValueError, match="must be vgg, alex or off, not 'resnet'"):
        chosen_network()


@pytest.mark.parametrize("network", ["vgg", "alex"])
def test_without_the_lpips_weights_eval_says_so_and_reports_the_rest(
    network, plain_run, hub, monkeypatch, capsys
):
    monkeypatch.setenv("AA_GAUSSIANS_LPIPS", network)
    monkeypatch.setattr(torch.hub, "download_url_to_file", hub)
    results = evaluate(plain_run)
    assert hub.call_count == 1 and "LPIPS is left out" in capsys.readouterr().out
    assert "psnr_d8" in results and "ssim_d8" in results and "lpips" not in results


def test_training_never_downloads_nor_does_anything_offline(plain, hub, monkeypatch, tmp_path):
    run = train(plain, tmp_path, steps=5)
    monkeypatch.setenv("AA_GAUSSIANS_OFFLINE", "1")
    assert (run / "scores.json").exists() and "lpips" not in evaluate(run) and not hub.called


def test_logged_scores_equal_those_of_ns_eval(plain, tmp_path):
    flags = {"steps_per_save": 40, "steps_per_eval_all_images": 40, "steps_per_eval_image": 40}
    run = train(plain, tmp_path, steps=80, save_only_latest_checkpoint=False, **flags)
    events = EventAccumulator(str(run)).Reload()
    assert "Eval Images/img_d8" in events.Tags()["images"] and events.Scalars("Train Loss")
    final = evaluate(run)
    assert final["psnr"] == json.loads((run / "scores.json").read_text())["psnr"]
    (run / "nerfstudio_models/step-000000079.ckpt").unlink()
    midway = evaluate(run)
    for name in ("psnr", "psnr_d1", "psnr_d8", "ssim", "ssim_d4"):
        logged = events.Scalars(f"Eval Images Metrics Dict (all images)/{name}")
        assert [(each.step, each.value) for each in logged] == [
            (39, np.float32(midway[name])),
            (79, np.float32(final[name])),
        ]


def test_wandb_gets_the_loss_the_scores_and_the_config(plain, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    run = train(plain, tmp_path, steps=10, vis="wandb")
    logged = {
        name: value for call in wandb.log.call_args_list for name, value in call[0][0].items()
    }
    assert logged["Eval Images Metrics Dict (all images)/psnr"] == evaluate(run)["psnr"]
    assert 0 < logged["Train Loss"] < 1
    assert wandb.config.update.call_args[0][0]["max_num_iterations"] == 10


def test_one_eval_view_gives_valid_json_and_none_an_error(tmp_path):
    data = captures.write_transforms(tmp_path / "data", captures.shots()[:6])
    one = evaluate(train(data, tmp_path / "one", steps=5, data__hold_out_every=6))
    assert one["psnr_std"] == 0
    with pytest.raises(CaptureError, match="no photos left over to score on"):
        evaluate(train(data, tmp_path / "none", steps=5))


def test_masked_scores_are_those_of_the_pixels_kept():
    truth = torch.rand(40, 40, 3, generator=torch.Generator().manual_seed(0))
    image, mask = truth + 0.1, torch.arange(40).expand(40, 40) < 10
    image[:, 10:] = 0
    assert image_scores(image, truth, mask, None)["psnr"] == pytest.approx(20, abs=1e-3)
    assert image_scores(image, truth, mask & False, None) == {}


@pytest.mark.parametrize(
    ("method", "as_published", "filtered", "subpixels"),
    [
        ("analytic-splatting", False, True, "auto"),
        ("analytic-splatting", True, False, 1),
        ("mip-splatting", True, True, 1),
    ],
)
def test_as_published_sets_the_filter_and_the_subpixels(
    method, as_published, filtered, subpixels, plain, tmp_path
):
    run = train(plain, tmp_path, method, steps=2, pipeline__as_published=as_published)
    model = eval_setup(run / "config.yml")[1].model
    assert (model.scene().method.filter_3d, model.eval_subpixels()) == (filtered, subpixels)
    assert load_run(run).scene.method == model.scene().method


def test_a_supersampled_run_is_scored_as_it_was_trained(plain, tmp_path):
    run = train(plain, tmp_path, model__train_subpixels=2, model__render_method="classic")
    pipeline = eval_setup(run / "config.yml")[1]
    model, view = pipeline.model, pipeline.datamanager.train_views[0]
    assert model.eval_subpixels() == 2

    def psnr(subpixels):
        model.config.subpixels = subpixels
        return next(pipeline.scorer().score(view)).scores["psnr"]

    assert psnr(2) > psnr(1) + 3 and psnr(2) > psnr(4)


def test_supersampling_past_the_size_limit_is_refused(plain, tmp_path):
    with pytest.raises(SystemExit, match="train_subpixels is too high"):
        train(plain, tmp_path, model__train_subpixels=5000)
