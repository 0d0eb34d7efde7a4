"""A capture trains alike however long it is, and however many seed points it has."""

import json

import numpy as np
import plyfile
from captures import shots, write_transforms
from runs import train, true_psnr

from aa_gaussians.demo.scene import surface_points

CAP = {"model__max_gaussians": 4500}


def write_points(folder, positions, colours):
    vertices = np.rec.fromarrays([*positions.T, *colours.T], names="x,y,z,red,green,blue")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(folder / "pc.ply")


def points(count):
    positions, colours = surface_points(count)
    return positions.double().numpy(), (colours * 255).byte().numpy()


def test_a_long_capture_and_a_dense_cloud_train_as_well_as_a_plain_one(plain, tmp_path):
    usual = true_psnr(train(plain, tmp_path / "plain", **CAP))

    dense = write_transforms(tmp_path / "dense", shots())
    write_points(dense, *points(100_000))
    assert true_psnr(train(dense, tmp_path / "a", **CAP)) > usual - 1

    long, away = write_transforms(tmp_path / "long", shots() * 2), np.array([1000.0, 0, 0])
    listing = json.loads((long / "transforms.json").read_text())
    for frame, shot in zip(listing["frames"][len(shots()) :], shots(), strict=True):
        frame["transform_matrix"] = shot.to_world(offset=away).tolist()
    (long / "transforms.json").write_text(json.dumps(listing))
    positions, colours = points(1500)
    write_points(long, np.vstack([positions, positions + away]), np.vstack([colours, colours]))
    run = train(long, tmp_path / "b", steps=400, model__max_gaussians=9000)
    assert min(true_psnr(run), true_psnr(run, offset=tuple(away))) > usual - 1
