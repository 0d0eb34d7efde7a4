"""What the emulator counts, and the ways in which it can be made wrong."""

import ctypes

import torch

from aa_gaussians import Fitter, Recipe
from aa_gaussians.native import backend


class Counts(ctypes.Structure):
    """emulator::Counts. A warp is 32 Gaussians, and a patch is 8 x 4 pixels."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("launches", "library_calls", "copies", "waits", "sorted_pairs"),
            *("projected_warps", "updated_warps"),
            *("queue_sorts", "sorted_patches", "resorted_patches", "recorded_pages"),
        )
    )


class Sabotage(ctypes.Structure):
    _fields_ = (("launch_without_a_block", ctypes.c_long), ("atomics_overwrite", ctypes.c_bool))


def _zeroed(emulator, name, kind):
    address_of = getattr(ctypes.CDLL(emulator.__file__), name)
    address_of.restype = ctypes.POINTER(kind)
    ctypes.memset(address_of(), 0, ctypes.sizeof(kind))
    return address_of().contents


def fresh_counts(emulator):
    """The emulator's own counts, set to zero. They go on changing."""
    return _zeroed(emulator, "emulator_counts", Counts)


def no_sabotage(emulator):
    """The emulator's own switches, all set to off."""
    return _zeroed(emulator, "emulator_sabotage", Sabotage)


def step_counts(emulator, scene, camera, method):
    """The counts of a training step after its forward pass, and after its backward pass.

    A first step may be repeated with more room, and only the last attempt is counted.
    """
    fitter = Fitter(scene, [camera], method, Recipe.fine_tune(), 100)
    counts, after = fresh_counts(emulator), {}

    def observe(stage):
        after[stage] = Counts.from_buffer_copy(counts)
        if stage == "project backward":
            fresh_counts(emulator)

    with backend.observing(observe):
        fitter.step(camera, torch.zeros(camera.height, camera.width, 3))
    return after["blend"], after["project backward"]
