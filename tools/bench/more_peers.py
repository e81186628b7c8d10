"""The peers beyond PyTorch and safetensors, which only the sections on one process import."""

import os
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX looks for accelerators, and asks the network

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import torch
from fastsafetensors import fastsafe_open
from tensorizer import TensorDeserializer, TensorSerializer

from . import disk, peers
from .peers import Format
from .states import State


def as_array(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def save_orbax(state: State, folder: Path) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {name: as_array(t) for name, t in state.items()})
    disk.make_durable(folder)


def load_orbax(folder: Path, into: State) -> None:
    arrays = {name: as_array(tensor) for name, tensor in into.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, loaded in checkpointer.restore(folder / "state", arrays).items():
            np.copyto(arrays[name], loaded)


def save_tensorizer(state: State, folder: Path) -> None:
    serializer = TensorSerializer(folder / "state.tensors")
    serializer.write_state_dict(state)
    serializer.close()
    disk.make_durable(folder)


def load_tensorizer(folder: Path, into: State) -> None:
    with TensorDeserializer(folder / "state.tensors", device="cpu") as loaded:
        peers.copy({name: tensor.detach() for name, tensor in loaded.items()}, into)


def load_fastsafetensors(folder: Path, into: State) -> None:
    with fastsafe_open([str(folder / "state.safetensors")], device="cpu", nogds=True) as file:
        peers.copy({name: file.get_tensor(name) for name in into}, into)


WRITERS = {
    **peers.PEERS,
    "Orbax": Format(save_orbax, load_orbax),
    "tensorizer": Format(save_tensorizer, load_tensorizer),
}
READERS = {**WRITERS, "fastsafetensors": Format(peers.save_safetensors, load_fastsafetensors)}
