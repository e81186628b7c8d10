"""The layout of Lightning's own checkpoint files."""

from __future__ import annotations

from typing import Any

from .._state import _omegaconf

VERSION = "pytorch-lightning_version"  # a key that each of them has
BUILT = "chunkpoint_optimizer_settings"  # and one that only the plug-in's checkpoints have


def as_file(state: dict[str, Any]) -> dict[str, Any]:
    """Lightning's own dict, from a state that the plug-in saved."""
    checkpoint = {**state["lightning"], "state_dict": state["model"]}
    checkpoint.pop(BUILT, None)
    for owner in ("", "datamodule_"):  # Lightning makes a config anew from its class
        kind = type(checkpoint.get(f"{owner}hyper_parameters"))
        if _omegaconf.is_config(kind):
            checkpoint.setdefault(f"{owner}hparams_type", kind)
    if "optim" in state:
        checkpoint["optimizer_states"] = state["optim"]
    return checkpoint
