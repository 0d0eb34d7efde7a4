"""A real COLMAP capture with lens distortion, which nerfstudio turns, moves and rescales."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nerfstudio.data.utils.colmap_parsing_utils import read_images_text
from nerfstudio.scripts.train import main as train
from nerfstudio.utils.eval_utils import eval_setup
from scenes import psnr

from aa_gaussians import Gaussians, render
from aa_gaussians.cli import main
from aa_gaussians.studio.cameras import to_camera
from aa_gaussians.studio.config import GaussianTrainerConfig


@pytest.fixture(scope="module")
def door(shared, tmp_path_factory):
    config = GaussianTrainerConfig.for_method("mip-splatting")
    config.data, config.output_dir = shared / "data/door", tmp_path_factory.mktemp("door")
    config.max_num_iterations, config.vis = 300, "tensorboard"
    config.pipeline.model.sh_lr = 5e-3  # so that a short run's colour depends on the view
    config.pipeline.model.subpixels = 1
    config.pipeline.datamanager.train_downscales = config.pipeline.datamanager.eval_downscales = (
        8,
    )
    train(config)
    return config.get_base_dir() / "config.yml"


def test_an_export_seen_from_colmaps_own_poses_is_the_model(shared, door, tmp_path):
    main(["export", str(door), str(tmp_path / "door.ply")])
    exported, pipeline = Gaussians.load(tmp_path / "door.ply"), eval_setup(door)[1]
    poses = {p.name: p for p in read_images_text(shared / "data/door/sparse/0/images.txt").values()}
    dataset = pipeline.datamanager.eval_dataset
    for index, file in enumerate(dataset.image_filenames):
        camera, pose, viewmat = (
            to_camera(dataset.cameras, index).scaled(1 / 4),
            poses[file.name],
            torch.eye(4),
        )
        viewmat[:3] = torch.from_numpy(np.column_stack([pose.qvec2rotmat(), pose.tvec]))
        own, original = render(pipeline.model.scene(), camera).rgb, replace(camera, viewmat=viewmat)
        flat = replace(exported, sh=exported.sh[:, :1])
        scores = [psnr(render(scene, original).rgb, own) for scene in (exported, flat)]
        print(f"{file.name}: {scores[0]:.1f} dB, and without the higher SH {scores[1]:.1f} dB")
        assert scores[0] > 50 > scores[1] + 5


def test_a_render_through_the_lens_lines_up_with_the_photo(door):
    pipeline = eval_setup(door)[1]
    dataset = pipeline.datamanager.train_dataset
    lens = dataset.cameras[3:4]

    def score(cameras):
        images = pipeline.model.get_outputs_for_camera(cameras)["rgb"], dataset[3]["image"]
        return psnr(*(torch.nn.functional.avg_pool2d(i.permute(2, 0, 1), 8) for i in images))

    through, ignoring = score(lens), score(replace(lens, distortion_params=None))
    print(f"through the lens {through:.1f} dB, as a pinhole {ignoring:.1f} dB")
    assert through > ignoring + 0.5
