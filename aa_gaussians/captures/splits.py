"""Which photos are trained on and which are scored, chosen as nerfstudio's parsers choose."""

from __future__ import annotations

import math

import numpy as np

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import Entry, Listing
from aa_gaussians.captures.options import ReadOptions

Splits = dict[str, list[Entry]]  # train, val and test


def split(
    listing: Listing, present: list[Entry], options: ReadOptions, keep_named_out: bool = True
) -> tuple[Splits, str]:
    """The splits, and the rule in words.

    Where a dataset names only the photos to score on, `keep_named_out` trains on all the others.
    """
    exists = set(present)
    named = {
        name: [entry for entry in entries if entry in exists]
        for name, entries in listing.named_splits.items()
    }
    if named:
        scored = {*named.get("val", ()), *named.get("test", ())}
        if "train" in named:
            train = named["train"]
        elif keep_named_out:
            train = [entry for entry in present if entry not in scored]
        else:
            train = _by_rule(listing, present, options)[0]
        # A dataset that names only one split to score on has it serve for both.
        val, test = named.get("val", named.get("test", [])), named.get("test", named.get("val", []))
        rule = "as the dataset names them"
    else:
        train, test, rule = _by_rule(listing, present, options)
        val = test
    if every := options.hold_out_every:
        val = test = train[every // 2 :: every]
        held = set(test)
        train = [entry for entry in train if entry not in held]
        rule = f"one training photo in {every} is held out"
    return {"train": train, "val": val, "test": test}, rule


def _by_rule(
    listing: Listing, entries: list[Entry], options: ReadOptions
) -> tuple[list[Entry], list[Entry], str]:
    mode, count = options.eval_mode or listing.eval_mode, len(entries)
    if mode == "all":
        return entries, entries, "the same photos for both"
    if mode == "interval":
        trains = np.arange(count) % options.eval_interval != 0
        rule = f"one in {options.eval_interval} is scored"
    elif mode == "fraction":
        chosen = math.ceil(count * options.train_split_fraction)
        trains = np.isin(np.arange(count), np.linspace(0, count - 1, chosen, dtype=int))
        rule = f"{options.train_split_fraction:.0%} train, evenly spread"
    else:
        for entry in entries:
            if "train" not in entry.path.name and "eval" not in entry.path.name:
                raise CaptureError(
                    f"{entry.path} has neither 'train' nor 'eval' in its name, "
                    "which eval_mode 'filename' needs"
                )
        trains = np.array(["train" in entry.path.name for entry in entries])
        rule = "by 'train' or 'eval' in their names"
    train = [entries[index] for index in np.flatnonzero(trains)]
    return train, [entries[index] for index in np.flatnonzero(~trains)], rule
