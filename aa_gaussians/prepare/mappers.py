"""COLMAP's two ways of placing cameras. Each gives groups of photos, the largest first."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pycolmap

from aa_gaussians.prepare.features import Features
from aa_gaussians.prepare.progress import stage

_TRACKS_PER_PHOTO = 200
"""The longest tracks place the cameras as well as all would. The rest are triangulated after."""
_FEWEST_POINTS = 15
"""A photo that sees fewer of the scene's points has no pose to rely on."""


def all_at_once(features: Features) -> list[pycolmap.Reconstruction]:
    """Global mapping: quick, and a false match is outvoted by the others."""
    options = pycolmap.GlobalPipelineOptions(num_threads=features.threads, random_seed=0)
    options.mapper.track_required_tracks_per_view = _TRACKS_PER_PHOTO
    options.mapper.skip_retriangulation = True
    options.mapper.global_positioning.use_gpu = False
    options.mapper.bundle_adjustment.ceres.use_gpu = False
    with tempfile.TemporaryDirectory(dir=features.database.parent) as scratch:
        with stage("Placing cameras", 1):
            # Calibrating strikes out the pairs that it distrusts, which another try may need.
            database = shutil.copyfile(features.database, Path(scratch, "calibrated.db"))
            calibration = pycolmap.ViewGraphCalibrationOptions(random_seed=0)
            pycolmap.calibrate_view_graph(database, calibration)
            found = pycolmap.global_mapping(database, features.images, scratch, options)
        if models := _largest_first(found.values()):
            with stage("Finding seed points", 1):
                arguments = features.database, features.images, scratch
                models[0] = pycolmap.triangulate_points(
                    models[0], *arguments, options=_incremental(features.threads)
                )
    return _finished(models, features.threads)


def one_by_one(features: Features) -> list[pycolmap.Reconstruction]:
    """Incremental mapping: slower, and it copes with fewer matches and an unknown lens."""
    with (
        stage("Placing cameras one by one", len(features.ids)) as advance,
        tempfile.TemporaryDirectory(dir=features.database.parent) as scratch,
    ):
        found = pycolmap.incremental_mapping(
            *(features.database, features.images, scratch, _incremental(features.threads)),
            next_image_callback=lambda: advance(1),
        )
    return _finished(_largest_first(found.values()), features.threads)


def _largest_first(models: Iterable[pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    return sorted(models, key=lambda model: -model.num_reg_images())


def _incremental(threads: int) -> pycolmap.IncrementalPipelineOptions:
    """The adjustments along the way are looser than COLMAP's, as a last one follows."""
    return pycolmap.IncrementalPipelineOptions(
        num_threads=threads,
        random_seed=0,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-4,
        ba_local_max_refinements=1,
        ba_local_max_num_iterations=10,
        ba_local_function_tolerance=1e-3,
    )


def _finished(models: list[pycolmap.Reconstruction], threads: int) -> list[pycolmap.Reconstruction]:
    """Drops the largest group's unsupported poses, and adjusts the rest a last time."""
    if not models:
        return []
    model = models[0]
    images = [model.image(key) for key in model.reg_image_ids()]
    for image in images:
        if image.num_points3D < _FEWEST_POINTS:
            model.deregister_frame(image.frame_id)
    if model.num_reg_images() < 3:
        return []
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = 0.5  # pixels
    solver = options.ceres.solver_options
    solver.num_threads, solver.function_tolerance, solver.max_num_iterations = threads, 1e-4, 50
    config = pycolmap.BundleAdjustmentConfig()
    for key in model.reg_image_ids():
        config.add_image(key)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    with stage("Refining", 1):  # `pycolmap.bundle_adjustment` would turn COLMAP's log back on
        pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    model.update_point_3d_errors()
    return models
