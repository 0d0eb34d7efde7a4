"""The `aa-gaussians` command. Each subcommand imports what it needs, so that --help is quick."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from aa_gaussians.method import MethodName

Viewer = Literal["as-trained", "0.1", "0.3", "none"]
Triple = tuple[float, float, float]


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


def prepare(
    source: Annotated[Path, tyro.conf.arg(metavar="VIDEO_OR_FOLDER")],
    output: Annotated[Path, tyro.conf.arg(metavar="OUT")],
    /,
    frames: int | None = None,
    fisheye: bool = False,
    threads: int | None = None,
) -> None:
    """Find the camera poses of a video or a folder of photos, and write a capture to train on.

    Args:
        source: A video, or a folder of photos.
        output: A new or empty folder, which ns-train then takes as --data.
        frames: The most frames to take from a video. Default: up to 300, by the camera's movement.
        fisheye: The lens is a fisheye, as an action camera's is.
        threads: Default: one for each core.
    """
    from aa_gaussians.prepare.command import prepare as run

    run(source, output, frames, fisheye, threads)


def check() -> None:
    """Compare every back end with the reference, and print versions and a verdict."""
    from aa_gaussians.check import check as run_checks

    run_checks()


def view(
    source: Annotated[Path, tyro.conf.arg(metavar="RUN_OR_FILE")],
    /,
    host: str = "127.0.0.1",
    port: int = 7007,
    method: MethodName | None = None,
) -> None:
    """Open a run or a splat file in the browser. The dataset is not needed.

    Args:
        source: A run's folder, its config.yml or a checkpoint; or any splat file.
        host: The address to listen on. Anyone who can reach it can see the scene.
        port: The port to listen on, or the first free one after it.
        method: How a file that does not name its method was trained.
    """
    from aa_gaussians.export.source import Source

    opened = Source.read(source, method)  # a bad file is refused before viser's slow import

    from aa_gaussians.viewing.app import serve

    serve(opened, source.resolve().name.partition(".")[0], host, port)


def fly(
    source: Annotated[Path, tyro.conf.arg(metavar="RUN_OR_FILE")],
    output: Annotated[Path, tyro.conf.arg(metavar="VIDEO")],
    /,
    route: Literal["auto", "orbit", "cameras"] = "auto",
    seconds: float | None = None,
    fps: int = 30,
    size: tuple[int, int] | None = None,
    up: Triple | None = None,
    method: MethodName | None = None,
) -> None:
    """Render a smooth fly-through video of a run or a splat file. The dataset is not needed.

    Args:
        source: A run's folder, its config.yml or a checkpoint; or any splat file.
        output: The video to write: .mp4, .mov or .mkv.
        route: Around the scene, or along a run's training cameras. auto orbits, unless the
            cameras have no common subject.
        seconds: The video's length. By default 4 to 60, by the length of the route.
        fps: Frames in each second.
        size: The width and the height. By default 1280 720, or 720 1280 for upright photos.
        up: The direction that is up, for a file that does not record it.
        method: How a file that does not name its method was trained.
    """
    from aa_gaussians.export.source import Source
    from aa_gaussians.viewing.flythrough import Flight

    Flight(output, route, seconds, fps, size, up).render(Source.read(source, method))


def export(
    source: Annotated[Path, tyro.conf.arg(metavar="RUN_OR_FILE")],
    output: Annotated[Path, tyro.conf.arg(metavar="OUT")],
    /,
    max_gaussians: int | None = None,
    max_megabytes: float | None = None,
    levels: int = 0,
    sh_degree: int | None = None,
    crop_centre: Triple | None = None,
    crop_size: Triple | None = None,
    crop_turn: Triple | None = None,
    remove_floaters: bool = False,
    coordinates: Literal["dataset", "model", "upright"] = "dataset",
    viewer: Annotated[Viewer, tyro.conf.arg(name="for")] = "as-trained",
    lossless: bool = False,
    steps: int | None = None,
    method: MethodName | None = None,
    spz_version: Literal[3, 4] = 4,
) -> None:
    """Write a run or a splat file in any format, cropped or shrunk. The dataset is not needed.

    Args:
        source: A run's folder, its config.yml or a checkpoint; or any splat file.
        output: The file to write: .ply, .compressed.ply, .spz, .sog, .glb or .gltf.
        max_gaussians: Keep the Gaussians that add most to the images, and refit them.
        max_megabytes: The same, with as many as fit in a file of this size.
        levels: Also write this many coarser levels, each with a quarter of the Gaussians of the
            last, as NAME.lod1.ply and so on, and all of them as a streamed SOG in NAME.lod/.
        sh_degree: Lower the degree of view-dependent colour to this, and refit.
        crop_centre: The centre of a box to crop to, in the coordinates that are written.
        crop_size: The lengths of that box's sides.
        crop_turn: Degrees by which that box is turned about x, then y, then z.
        remove_floaters: Leave out specks in the air, and what veils a training camera.
        coordinates: The dataset's own; the centred and rescaled ones that training uses; or
            centred, rescaled and levelled, with -y up as web viewers expect.
        viewer: Adapt to viewers with this 2D filter, or none: 0.1 (Brush, PlayCanvas), 0.3 (Spark).
        lossless: Keep the 3D filter in a filter_3D column, where by default it is baked in.
        steps: The length of each fit. By default 2000 for a budget or a level, else 1000.
        method: How a file that does not name its method was trained.
        spz_version: Version 3 is for viewers that do not open 4.
    """
    if (crop_centre is None) != (crop_size is None) or (crop_turn and not crop_size):
        raise ValueError("a crop box needs both --crop-centre and --crop-size")

    from aa_gaussians.export import pipeline
    from aa_gaussians.export.box import Box
    from aa_gaussians.export.options import Options
    from aa_gaussians.export.source import Source

    box = None
    if crop_centre and crop_size:
        box = Box.from_degrees(crop_centre, crop_size, crop_turn or (0, 0, 0))
    options = Options(
        lossless=lossless,
        viewer=None if viewer == "as-trained" else viewer,
        coordinates=coordinates,
        box=box,
        remove_floaters=remove_floaters,
        sh_degree=sh_degree,
        max_gaussians=max_gaussians,
        max_megabytes=max_megabytes,
        levels=levels,
        steps=steps,
        spz_version=spz_version,
    )
    options.check(output)
    pipeline.export(Source.read(source, method), output, options)


def main(args: Sequence[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            # A warning is for the user, who has no use for its place in the source.
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            tyro.extras.subcommand_cli_from_dict(
                {
                    "prepare": prepare,
                    "demo": demo,
                    "check": check,
                    "view": view,
                    "fly": fly,
                    "export": export,
                },
                prog="aa-gaussians",
                description="What the ns-* commands cannot do for anti-aliased Gaussian splatting.",
                args=args,
                config=(tyro.conf.FlagCreatePairsOff,),
            )
    except (ValueError, OSError) as error:
        sys.exit(f"aa-gaussians: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        # The process ends here, and need not take torch's modules apart first. But triton would
        # report each of its objects as leaked.
        if args is None and "triton" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    main()
