"""The `aa-gaussians` command. Each subcommand imports what it needs, so that --help is quick."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

Viewer = Literal["as-trained", "0.1", "0.3", "none"]


def demo(output_dir: Path = Path("aa-gaussians-demo"), steps: int = 2000, size: int = 256) -> None:
    """Ray-trace a small scene, train on it, and compare classic and mip at four zooms.

    Args:
        output_dir: Where the dataset, the runs, the PLY, the scores and the picture go.
        steps: Training steps for each of the two methods.
        size: The side of the training images, a multiple of 8.
    """
    warnings.simplefilter("ignore", FutureWarning)  # torch's, about nerfstudio's imports

    from aa_gaussians.demo.run import run_demo

    run_demo(output_dir, steps, size)


def check() -> None:
    """Compare every back end with the reference, and print versions and a verdict."""
    from aa_gaussians.check import check as run_checks

    run_checks()


def view(file: Path, /, host: str = "127.0.0.1", port: int = 7007) -> None:
    """Open a splat file in the browser.

    Args:
        file: A PLY, an SPZ, or a SOG archive or folder.
        host: The address to listen on. Anyone who can reach it can see the scene.
        port: The port to listen on, or the first free one after it.
    """
    from aa_gaussians.formats import load
    from aa_gaussians.formats.common import recorded_up
    from aa_gaussians.native.backend import default_device, describe

    scene, device = load(file), default_device()

    from aa_gaussians.viewing.app import FileViewer

    viewer = FileViewer(scene.to(device), recorded_up(file), host, port)
    print(f"{len(scene):,} Gaussians on {describe(device)}")
    print(f"Open http://{host}:{viewer.server.get_port()} (Ctrl-C stops)", flush=True)
    try:
        threading.Event().wait()
    except KeyboardInterrupt:
        viewer.stop()


def export(
    run: Annotated[Path, tyro.conf.arg(metavar="RUN")],
    output: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    lossless: bool = False,
    viewer: Annotated[Viewer, tyro.conf.arg(name="for")] = "as-trained",
    coordinates: Literal["dataset", "model"] = "dataset",
    steps: int = 1000,
) -> None:
    """Write a trained scene as a PLY or an SPZ. The dataset is not needed.

    Args:
        run: A run's folder, its config.yml, or a checkpoint.
        output: The file to write, ending in .ply or .spz.
        lossless: Keep the 3D filter in a filter_3D column, where by default it is baked in.
        viewer: Adapt to viewers with this 2D filter, or none: 0.1 (Brush, PlayCanvas), 0.3 (Spark).
        coordinates: The dataset's own, or the turned and rescaled ones that nerfstudio trains in.
        steps: The length of the fit that --for runs.
    """
    from aa_gaussians.export.run import export_run
    from aa_gaussians.runs.checkpoint import load_run

    target = None if viewer == "as-trained" else viewer
    export_run(load_run(run), output, lossless, target, coordinates == "dataset", steps)


def main(args: Sequence[str] | None = None) -> None:
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"demo": demo, "check": check, "view": view, "export": export},
            prog="aa-gaussians",
            description="What the ns-* commands cannot do for anti-aliased Gaussian splatting.",
            args=args,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except (ValueError, OSError) as error:
        sys.exit(f"aa-gaussians: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
