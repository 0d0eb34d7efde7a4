"""Camera poses and seed points from matched features."""

from __future__ import annotations

import tempfile

import pycolmap

from aa_gaussians.prepare.features import Features
from aa_gaussians.prepare.pairs import in_sequence, most_alike
from aa_gaussians.prepare.progress import stage

_VIDEO_GAPS, _PHOTO_GAPS = (1, 2, 4, 8), (1, 2)
_ALIKE_IN_VIDEO, _ALIKE_IN_PHOTOS, _ALIKE_ON_RETRY = 4, 8, 25
_NEARLY_ALL = 0.98


def match_likely_pairs(features: Features, is_video: bool) -> None:
    """Neighbours in time, and the photos that look most alike, which closes loops and cuts."""
    count = len(features.stills)
    pairs = in_sequence(count, _VIDEO_GAPS if is_video else _PHOTO_GAPS)
    each = _ALIKE_IN_VIDEO if is_video else _ALIKE_IN_PHOTOS
    features.match(pairs | most_alike(features.likeness, range(count), each, pairs), "Matching")


def reconstruct(features: Features) -> list[pycolmap.Reconstruction]:
    """The groups of photos that could be placed relative to each other, the largest first."""
    models = _map(features, "Placing cameras")
    placed = set(models[0].reg_image_ids()) if models else set()
    if len(placed) < _NEARLY_ALL * len(features.ids):
        left = [index for index, key in enumerate(features.ids) if key not in placed]
        pairs = most_alike(features.likeness, left, _ALIKE_ON_RETRY, features.tried)
        if pairs:
            features.match(pairs, f"Matching the other {len(left)} more widely")
            again = _map(features, "Placing cameras again")
            if again and again[0].num_reg_images() > len(placed):
                models = again
    if models:
        _polish(models[0], features.threads)
    return models


def _map(features: Features, title: str) -> list[pycolmap.Reconstruction]:
    # The adjustments along the way are looser than COLMAP's. `_polish` makes up for that.
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=features.threads,
        random_seed=0,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-5,
        ba_local_max_refinements=1,
        ba_local_max_num_iterations=10,
        ba_local_function_tolerance=1e-3,
    )
    with (
        stage(title, len(features.ids)) as advance,
        tempfile.TemporaryDirectory(dir=features.database.parent) as unused,
    ):
        models = pycolmap.incremental_mapping(
            features.database,
            features.images,
            unused,
            options,
            next_image_callback=lambda: advance(1),
        )
    return sorted(models.values(), key=lambda model: -model.num_reg_images())


def _polish(model: pycolmap.Reconstruction, threads: int) -> None:
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = 0.5  # pixels
    solver = options.ceres.solver_options
    solver.num_threads, solver.function_tolerance, solver.max_num_iterations = threads, 1e-5, 50
    config = pycolmap.BundleAdjustmentConfig()
    for key in model.reg_image_ids():
        config.add_image(key)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    with stage("Refining", 1):  # `pycolmap.bundle_adjustment` would turn COLMAP's log back on
        pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    model.update_point_3d_errors()
