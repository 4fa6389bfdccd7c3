"""All that makes one replica's model and optimizer the same as another's.

Their `state_dict`s leave some of that out, and loading them changes some.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer


def describe(model: Module, optimizer: Optimizer) -> dict[str, Any]:
    return {
        "model": model.state_dict(),
        "buffers": dict(model.named_buffers()),
        "optimizer": optimizer.state_dict(),
        # The optimizer may train some that are not the model's.
        "trained": _trained(optimizer),
        "requires_grad": [it.requires_grad for it in (*model.parameters(), *_trained(optimizer))],
    }


def restore(model: Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    trained = _trained(optimizer)
    for name, theirs in state["buffers"].items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        own = getattr(module, leaf, None)
        if own is not None and own.shape == theirs.shape:
            own.detach().copy_(theirs)
        elif hasattr(module, leaf):
            # It is one that the model fills or grows as it runs.
            setattr(module, leaf, theirs.to((trained[0] if own is None else own).device))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

    numbers = [it for group in state["optimizer"]["param_groups"] for it in group["params"]]
    for parameter, theirs, number in zip(trained, state["trained"], numbers, strict=True):
        parameter.detach().copy_(theirs)
        # Loading has cast these to their parameter's type.
        for key, value in state["optimizer"]["state"].get(number, {}).items():
            loaded = optimizer.state[parameter][key]
            if isinstance(value, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
    for parameter, flag in zip(
        (*model.parameters(), *trained), state["requires_grad"], strict=True
    ):
        parameter.requires_grad_(flag)


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
