"""The examples that need only the renderer."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_fitted_features_hold_in_a_new_view():
    before, after = runpy.run_path(EXAMPLES / "fit_features.py")["main"]()
    assert before > 0.5 and after < 0.07


def test_gsplats_strategy_grows_a_better_scene_than_none():
    main = runpy.run_path(EXAMPLES / "gsplat_training.py")["main"]
    (count, score), (fewer, without) = main(), main(threshold=1e9)
    assert fewer <= 100 and count > 300
    assert score > 30 and score > without + 2
