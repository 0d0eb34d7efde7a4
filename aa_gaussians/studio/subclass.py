"""Trains and stores what a user's model subclass adds: parameters, optimizers and callbacks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.engine.optimizers import Optimizers
from torch import Tensor

from aa_gaussians.runs.errors import CheckpointError
from aa_gaussians.studio.losses import TrainableModel
from aa_gaussians.training.distributed import Ranks

_NOT_OWN = ("camera_optimizer.", "device_indicator_param")


class Additions:
    """All of it does nothing for our own model, which adds none of them."""

    def __init__(
        self,
        model: TrainableModel,
        optimizers: Optimizers,
        callbacks: list[TrainingCallback],
        ranks: Ranks,
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._callbacks, self._ranks = callbacks, ranks

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        """The step within leaves gradients on the subclass's parameters."""
        self._model.step = step
        self.call(TrainingCallbackLocation.BEFORE_TRAIN_ITERATION, step)
        self._optimizers.zero_grad_all()
        yield
        if self._ranks.count > 1:
            self._average_gradients()
        self._optimizers.optimizer_step_all()
        self._optimizers.scheduler_step_all(step)
        self.call(TrainingCallbackLocation.AFTER_TRAIN_ITERATION, step)

    def call(self, location: TrainingCallbackLocation, step: int) -> None:
        for callback in self._callbacks:
            callback.run_callback_at_location(step, location)

    def _average_gradients(self) -> None:
        for group in self._optimizers.parameters.values():
            for parameter in group:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._ranks.sum(parameter.grad)
                parameter.grad /= self._ranks.count

    def state_dict(self) -> dict[str, Any] | None:
        state = {"model": _own_tensors(self._model)} | {
            kind: {name: _plain(each.state_dict()) for name, each in by_name.items()}
            for kind, by_name in self._stateful().items()
        }
        return state if any(state.values()) else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """What the checkpoint lacks starts afresh, so a subclass can continue a plain run."""
        if state is None:
            return
        load_own_parameters(self._model, state)
        for kind, by_name in self._stateful().items():
            for name in by_name.keys() & state[kind].keys():
                by_name[name].load_state_dict(deepcopy(state[kind][name]))  # off the mapped file

    def _stateful(self) -> dict[str, dict[str, Any]]:
        return {
            "optimizers": self._optimizers.optimizers,
            "schedulers": self._optimizers.schedulers,
        }


def load_own_parameters(model: torch.nn.Module, state: dict[str, Any] | None) -> None:
    own = _own_tensors(model)
    for name, stored in (state["model"] if state else {}).items():
        if name not in own or own[name].shape != stored.shape:
            raise CheckpointError(
                f"The checkpoint has {name} of shape {list(stored.shape)}, and "
                f"{type(model).__name__} has not. Load it with the method that trained it."
            )
        own[name].copy_(stored)


def _own_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    tensors = model.state_dict().items()
    return {name: tensor for name, tensor in tensors if not name.startswith(_NOT_OWN)}


def _plain(item: Any) -> Any:
    """nerfstudio's schedulers leave numpy's numbers, which a checkpoint cannot hold."""
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return type(item)(map(_plain, item))
    return item.item() if isinstance(item, np.generic) else item
