"""Building and reading the files that the import and export tests use."""

import json
import os
import struct

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"


def values(seed, count=16):
    return np.random.default_rng(seed).standard_normal(count, dtype=np.float32)


def write(path, content):
    """Writes bytes, text, or a dict of arrays as a safetensors file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        save_file(content, path, metadata={"format": "pt", "from": path.name})
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_folder(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def by_hand(header, data=b""):
    """The bytes of a safetensors file that no library would write."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + data


def described(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def index_of(weight_map):
    return json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}, indent=2)


def sharded_model():
    shards = {
        "model-00001-of-00002.safetensors": {"encoder.a": values(1), "encoder.b": values(2)},
        "model-00002-of-00002.safetensors": {"llm.a": values(3), "llm.step": np.array(7)},
    }
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    return {**shards, INDEX: index_of(weight_map), "config.json": '{"layers": 2}\r\n'}


def tree(folder):
    """Each path below it: None for a folder, else its bytes and whether it is executable."""
    return {
        str(path.relative_to(folder)): (
            None if path.is_dir() else (path.read_bytes(), os.access(path, os.X_OK))
        )
        for path in folder.rglob("*")
    }


def files_of(folder):
    return {name: found[0] for name, found in tree(folder).items() if found}


def frozen(arrays):
    """Arrays in a form that compares with ==, bit for bit."""
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def tensors_in(path):
    with safe_open(path, "np") as file:
        names = file.keys()
        return frozen({name: file.get_tensor(name) for name in names})


def metadata_in(path):
    with safe_open(path, "np") as file:
        return file.metadata()
