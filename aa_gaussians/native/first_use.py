"""Compares a GPU with the CPU, the first time that a build of the kernels meets that card."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from aa_gaussians.native import backend
from aa_gaussians.native.trial import relative_error, trial

MOST_DIFFERENCE = 0.01
"""Rounding gives a hundredth of this or less. The rest is room for a fragment at the threshold of
alpha, which one device may keep and the other drop."""
_MOST_LINES = 12


def differences(module: ModuleType, device: torch.device) -> dict[str, float]:
    """The relative error of each result of the trial, against the CPU's."""
    expected = trial(backend.default_module("cpu"), torch.device("cpu"))
    found = trial(module, device)
    return {name: relative_error(found[name], value) for name, value in expected.items()}


def require_agreement(module: ModuleType, device: torch.device) -> None:
    """Raise `FaultyKernels` if the results differ. A pass is remembered on disk."""
    card = torch.cuda.get_device_properties(device)
    build = hashlib.sha256(Path(str(module.__file__)).read_bytes()).hexdigest()[:16]
    name = re.sub(r"\W+", "-", f"{card.name} {build}")
    stamp = Path(torch.hub.get_dir(), "aa-gaussians-checked", name)
    if stamp.exists():
        return
    try:
        errors = differences(module, device)
        faults = [f"{k}: off by {v:.1%}" for k, v in errors.items() if not v <= MOST_DIFFERENCE]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        faults = [str(error)]
    if faults:
        if len(faults) > _MOST_LINES:
            faults[_MOST_LINES:] = [f"and {len(faults) - _MOST_LINES} more"]
        raise backend.FaultyKernels(
            f"The CUDA kernels do not give the CPU's results on this {card.name} (compute "
            f"capability {card.major}.{card.minor}, build {build}, torch {torch.__version__}):\n"
            + "".join(f"  {fault}\n" for fault in faults)
            + "Please report this, with the output of `aa-gaussians check`. To work on the CPU "
            'meanwhile, set CUDA_VISIBLE_DEVICES="".'
        )
    with suppress(OSError):  # where nothing can be written, each process checks for itself
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()
