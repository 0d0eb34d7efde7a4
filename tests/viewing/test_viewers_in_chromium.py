"""Both viewers, started by their commands and taken through every control, at two widths."""

import json
import sys

import av
import numpy as np
import pytest
import torch
from nerfstudio.scripts import render as ns_render
from panel import DESKTOP, PHONE, Panel, serving, until
from scenes import FACADE_PLACE

from aa_gaussians import Gaussians
from aa_gaussians.cli import main
from aa_gaussians.runs.checkpoint import load_run


def change(first, second):
    return np.abs(first - second).mean()


def light(picture):
    return picture.mean()


def drawn(picture):
    return picture.max(axis=-1) > 0.15


def covered(picture):
    """The share of pixels that are unlike the empty corner."""
    return (np.abs(picture - picture[0, 0]).max(axis=-1) > 0.1).mean()


def flatness(picture):
    """The share of pixels on the object that equal their neighbour to the right."""
    return (np.abs(np.diff(picture, axis=1)).max(axis=-1) < 0.02)[drawn(picture)[:, 1:]].mean()


def has_divider(picture):
    middle = round(picture.shape[1] / 2)
    return (picture[:, middle] - picture[:, middle - 1]).mean(axis=-1).min() > 0.6


def check_first_view(panel, name):
    """The scene is whole and in the middle, the page shows it, and a drag goes round it."""
    first = panel.picture
    rows, columns = drawn(first).nonzero()
    assert len(rows) > 0.1 * min(first.shape[:2]) ** 2 and np.ptp(first, axis=-1).mean() > 0.005
    assert np.abs(np.array([rows.mean(), columns.mean()]) / first.shape[:2] - 0.5).max() < 0.15
    assert not drawn(first)[:, [0, -1]].any()
    assert change(panel.screenshot(name), first) < light(first) / 2
    eye, target = panel.camera()

    turned = panel.drag()
    assert change(turned, first) > light(first) / 5 and drawn(turned).sum() > len(rows) / 2
    assert np.linalg.norm(panel.camera()[0] - eye) > np.linalg.norm(target - eye) / 5
    panel.click("Reset view")
    panel.settled(lambda picture: change(picture, first) < light(first) / 20)


def use_shared_controls(panel, output, colour, alpha):
    mip = panel.picture
    same, unlike = light(mip) / 500, light(mip) / 100
    # The 3D filter keeps Gaussians from getting thinner than training could see.
    assert change(panel.toggle("3D filter"), mip) > unlike
    assert change(panel.toggle("3D filter"), mip) < same
    for method in ("analytic", "aaa"):
        assert 0 < change(panel.choose("Method", method), mip) < light(mip) / 4
    panel.choose("Method", "mip")
    fisheye = panel.choose("Projection", "fisheye")
    assert 0 < light(fisheye) < 0.7 * light(mip)
    assert 0 < light(panel.choose("Projection", "equirectangular")) < 0.7 * light(fisheye)
    panel.choose("Projection", "pinhole")

    # Zoomed out, one sample a pixel strays from the scene, and classic's dilation swells it.
    resolved = panel.enter("Zoom out", 16)
    assert flatness(resolved) > max(0.7, flatness(mip) + 0.1)
    single = panel.choose("Sub-pixels", "1")
    classic = panel.choose("Method", "classic")
    # Of all blocky pictures, the true average of each block is nearest in squares.
    assert np.square(resolved - mip).mean() < np.square(single - mip).mean()
    swollen = panel.choose(output, alpha)
    assert covered(panel.choose("Method", "mip")) < covered(swollen)

    panel.choose(output, colour)
    split, middle = panel.toggle("Compare"), mip.shape[1] // 2
    assert has_divider(split)
    assert change(split[:, : middle - 24], single[:, : middle - 24]) < same
    assert change(split[:, middle + 24 :], classic[:, middle + 24 :]) < same
    assert change(panel.enter("Divider", 0), classic) < same
    assert change(panel.choose("Method (right)", "mip"), single) < same
    sharp = panel.choose("Sub-pixels (right)", "auto")
    assert change(sharp, resolved) < same
    assert change(panel.toggle("3D filter (right)"), sharp) > same
    panel.enter("Divider", 0.5)
    panel.enter("Zoom out", 1)


def use_outputs(panel, label, colour, alpha, rate):
    """Compare is on, and at the end off."""
    solid, empty = drawn(colour), colour.max(axis=-1) < 0.01
    depth = panel.choose(label, "depth")
    assert change(depth[solid], colour[solid]) > 0.1 and depth[solid].std(axis=0).max() > 0.02
    cover = panel.choose(label, alpha)
    assert np.abs(np.median(cover[solid], axis=0) - np.median(cover[empty], axis=0)).max() > 0.2
    assert has_divider(depth) and has_divider(cover)
    assert change(panel.choose(label, rate)[solid], cover[solid]) > 0.1
    assert not has_divider(panel.toggle("Compare"))


def use_crop(panel, name, colour, switch, size, turn, centre, quarter_turn):
    """The box starts around the scene, outlined. It is left as a slab, of this many."""
    whole = panel.count()
    panel.tick(switch)
    red = panel.type_red("Background" if switch == "Crop" else "Background color")
    assert change(red[drawn(colour)], colour[drawn(colour)]) < 0.15 and panel.count() > 0.9 * whole
    shown = panel.screenshot(name)
    assert ((shown[..., 1] > red[..., 1] + 0.2) & (red[..., 1] < 0.02)).sum() > 100, "the outline"

    place = panel.row(centre).locator("input").first.input_value()
    assert panel.enter(centre, float(place) + 50)[..., 1].max() < 0.02
    panel.count(lambda count: count == 0)
    panel.enter(centre, place)
    side = float(panel.row(size).locator("input").nth(2).input_value())
    slab = panel.enter(size, round(side / 4, 2), index=2)
    level = panel.count(lambda count: 0 < count < whole / 2)
    assert change(panel.enter(turn, quarter_turn), slab) > light(colour) / 10
    return panel.count(lambda count: count not in (level, whole))


def check_download(panel, folder, count):
    scene = Gaussians.load(panel.download(folder))
    # An export leaves out Gaussians that are too faint to show.
    assert 0.95 * count <= len(scene) <= count
    assert scene.background == (1, 0, 0) and scene.up[2] > 0.99 and scene.method.name == "mip"
    assert (scene.means.median(dim=0).values - torch.tensor(FACADE_PLACE)).norm() < 2
    return scene


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_file_viewer(size, facade_run, page, tmp_path):
    main(["export", str(facade_run), str(tmp_path / "a.ply"), "--lossless"])
    with serving(tmp_path, "aa-gaussians", "view", "a.ply", "--port", "0") as address:
        panel = Panel(page, address, size)
        panel.fill("Max size", 384)
        panel.settled(lambda picture: max(picture.shape) == 384)
        check_first_view(panel, "view")
        colour = panel.picture
        use_shared_controls(panel, "Output", "colour", "alpha")
        use_outputs(panel, "Output", colour, "alpha", "sampling rate")
        panel.choose("Output", "colour")
        count = use_crop(panel, "view-crop", colour, "Crop", *CROP, 90)
        panel.pick("Format", ".spz")
        check_download(panel, tmp_path, count)
        upright = panel.toggle("Crop")
        assert change(panel.choose("Up", "-z"), upright) > light(colour) / 5
        page.set_viewport_size({"width": size[0] - 100, "height": 1000})
        narrow = panel.settled(lambda picture: picture.shape[0] > 1.5 * picture.shape[1])
        assert narrow[..., 1].max() > 0.5 and narrow[:, [0, -1], 1].max() < 0.1, "still whole"
        panel.check_faults()


CROP = ("Crop size", "Crop turn", "Crop centre")
STOCK_CROP = ("Crop scale", "Crop rotation", "Crop center")


def use_colour_map(panel, space=""):
    """The second output's controls have the same labels, but for a space."""
    first = panel.picture
    assert change(panel.choose(f"Colormap{space}", "gray"), first) > 0.01
    panel.toggle(f"Invert{space}")
    panel.enter(f"Min{space}", 0.2)
    assert light(panel.picture) < light(panel.enter(f"Max{space}", 0.4))
    panel.toggle(f"Normalize{space}")


def use_render_tab(panel, monkeypatch):
    panel.click("Render", "tab")
    panel.click("Generate Command")
    panel.says("Add two keyframes")
    panel.close_dialogue()
    panel.tick("Show spline")
    panel.fill("Transition (sec)", 0.25)
    panel.fill("Resolution", 96)
    panel.fill("Resolution", 64, index=1)
    panel.click("24")
    panel.fill("Render name", "it's a test")
    panel.enter("Default FOV", 50)
    panel.click("Add Keyframe")
    panel.drag(30)
    panel.click("Add Keyframe")
    duration = panel.row("Duration (sec)").locator("input")
    until(lambda: float(duration.input_value()) == 0.25)

    words = panel.command()
    monkeypatch.setattr(sys, "argv", words)
    ns_render.entrypoint()
    with av.open("renders/my door/it's a test.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") / 255 for frame in video.decode()]
    assert len(frames) == 6 and frames[0].shape == (64, 96, 3)
    assert change(frames[0], frames[-1]) > 0.002 and min(map(light, frames)) > 0.01

    for label in ("Show spline", "Move keyframes", "Move keyframes", "Show keyframes", "Loop"):
        panel.tick(label)
    until(lambda: float(duration.input_value()) == 0.5)
    panel.fill("Spline tension", 0.5)
    panel.fill("FPS", 20)
    panel.pick("Camera type", "Fisheye")
    with open(panel.command()[words.index("--camera-path-filename") + 1]) as file:
        path = json.load(file)
    assert (path["camera_type"], path["is_cycle"], path["fps"]) == ("fisheye", True, 20)
    assert len(path["camera_path"]) == 10 and path["smoothness_value"] == 0.5

    panel.click("Preview Render")
    panel.settled()
    panel.enter("Preview frame", 5)
    panel.click("Play")
    until(lambda: panel.row("Preview frame").locator("input:visible").input_value() != "5")
    panel.click("Pause")
    panel.click("Exit Render Preview")
    panel.click("Clear Keyframes")
    panel.close_dialogue("Yes")
    until(lambda: float(duration.input_value()) == 0)
    panel.click("Load Path")
    panel.says("Select existing camera path")
    panel.close_dialogue("Load")
    until(lambda: float(duration.input_value()) == 0.5)
    panel.click("Reset Up Direction")


def use_nerfstudios_viewer(panel, folder, monkeypatch):
    monkeypatch.chdir(folder)
    panel.fill("Max res", 364)
    panel.settled(lambda picture: max(picture.shape) == 364)
    check_first_view(panel, "ns")
    colour = panel.picture
    use_shared_controls(panel, "Output type", "rgb", "accumulation")
    use_outputs(panel, "Output type", colour, "accumulation", "sampling_rate")
    panel.choose("Output type", "depth")
    use_colour_map(panel)
    panel.choose("Output type", "rgb")

    split, middle = panel.toggle("Enable"), colour.shape[1] // 2
    assert change(split[:, : middle - 24], colour[:, : middle - 24]) < light(colour) / 500
    assert change(split[:, middle:], colour[:, middle:]) > 0.05
    use_colour_map(panel, " ")
    panel.enter("Split percentage", 0.2)
    panel.choose("Output render split", "accumulation")
    panel.toggle("Enable")
    panel.tick("Composite depth")
    panel.click("Hide Train Cams")

    count = use_crop(panel, "ns-crop", colour, "Enable ", *STOCK_CROP, 1.57)
    panel.click("Show Train Cams")
    panel.click("Reset Up Direction")
    panel.click("Export", "tab")
    downloaded = check_download(panel, folder, count)
    panel.fill("Output Directory", "my $exports")
    program, *words = panel.command()
    assert program == "aa-gaussians"
    main(words)
    exported = Gaussians.load(folder / "my $exports" / "my door.ply")
    torch.testing.assert_close(exported.means, downloaded.means)

    use_render_tab(panel, monkeypatch)
    panel.check_faults()


def test_ns_viewer_on_a_desktop(facade_run, page, tmp_path, monkeypatch):
    flags = ["--load-config", facade_run / "config.yml", "--viewer.websocket-port", "0"]
    with serving(tmp_path, "ns-viewer", *flags) as address:
        panel = Panel(page, address, DESKTOP)
        panel.says("Step: 300 of 300")
        assert "Pause Training" not in page.inner_text("body")
        assert panel.row("Method").bounding_box()["y"] < DESKTOP[1] - 30, "ours are in sight"
        use_nerfstudios_viewer(panel, tmp_path, monkeypatch)
        page.mouse.move(100, 100)
        page.mouse.wheel(0, 100)  # so that Ctrl-C comes while a frame is drawn
    panel.says("this viewer has closed")


def test_ns_train_on_a_phone_trains_as_if_unwatched(
    facade, facade_run, page, tmp_path, monkeypatch
):
    flags = ["--data", facade, "--max-num-iterations", "300", "--start-paused", "True"]
    flags += ["--viewer.websocket-port", "0", "--viewer.quit-on-train-completion", "False"]
    flags += ["--pipeline.model.stereo-seeds", "False"]
    with serving(tmp_path, "ns-train", "mip-splatting", *flags) as address:
        panel = Panel(page, address, PHONE)
        panel.settled(lambda picture: light(picture) > 0.005)
        seeds = panel.count()
        panel.says("Step: 0 of 300")
        panel.click("Fast")
        panel.settled(lambda picture: max(picture.shape) == 256)
        panel.fill("Train Util", 0)
        panel.choose("Method", "classic")
        panel.click("Resume Training")
        page.mouse.move(100, 100)

        def orbits_to_the_end():
            page.mouse.wheel(0, 1)
            page.wait_for_timeout(400)
            return list(tmp_path.rglob("scores.json"))

        [scores] = until(orbits_to_the_end)
        panel.says("Training finished")
        watched, unwatched = (load_run(run).scene for run in (scores.parent, facade_run))
        torch.testing.assert_close(watched.tensors(), unwatched.tensors(), rtol=0, atol=0)
        assert len(watched) != seeds
        panel.count(lambda count: count == len(watched))

        panel.pick("Method", "mip")
        panel.click("Reset view")
        use_nerfstudios_viewer(panel, tmp_path, monkeypatch)
