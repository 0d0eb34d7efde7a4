"""Runs `ns-train` with the arguments given, and says where its wall time went.

python benchmarks/ns_train.py mip-splatting blender-data --data lego

On a GPU, timing the stages makes the host wait after each, so take the total from a plain run.
"""

from __future__ import annotations

import time

import psutil
from nerfstudio.scripts.train import entrypoint
from timing import Stages, table

from aa_gaussians.native import backend


def main() -> None:
    started, stages, marks = psutil.Process().create_time(), Stages(), []

    def observe(stage: str) -> None:
        if not marks:
            marks.append(time.time())
        stages(stage)

    with backend.observing(observe):
        entrypoint()
    total = time.time() - started
    seconds = {name: value for name, value in stages.seconds.items() if name != "start"}
    outside = total - sum(seconds.values())
    seconds |= {"all outside the kernels": outside, "of which start-up": marks[0] - started}
    rows = [
        [name, f"{s:.1f}", f"{s / total:.1%}"] for name, s in (seconds | {"total": total}).items()
    ]
    print(table(["Stage", "Seconds", "Share"], rows))


if __name__ == "__main__":
    main()
