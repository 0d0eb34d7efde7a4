"""Ends ns-eval, ns-render, ns-export and ns-viewer with a message alone, for faults of the input.

They catch nothing, so a moved dataset or a damaged checkpoint would be buried under a traceback.
The exceptions are still raised, and a program that calls those commands can catch them.
"""

from __future__ import annotations

import sys
from functools import cache
from types import TracebackType

from aa_gaussians.captures.photos import CaptureError
from aa_gaussians.native.backend import FaultyKernels
from aa_gaussians.runs.errors import CheckpointError

INPUT_FAULTS = (CaptureError, CheckpointError, FaultyKernels)


@cache
def print_input_faults_plainly() -> None:
    stock = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if isinstance(error, INPUT_FAULTS):
            print(f"Error: {error}", file=sys.stderr)
        else:
            stock(kind, error, at)

    sys.excepthook = report
