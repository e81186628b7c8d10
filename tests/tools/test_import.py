"""Sources as people have them go in, and the same files come out."""

import json
import os
import resource

import numpy as np
import pytest
import torch
from model_files import (
    INDEX,
    POINTER,
    by_hand,
    described,
    frozen,
    index_of,
    sharded_model,
    tensors_in,
    tree,
    values,
    write,
    write_folder,
)
from safetensors.torch import load_file, save_file


@pytest.fixture
def round_trip(cli, store, tmp_path):
    """Imports a source and returns the folder that it is exported to."""

    def run(source, *flags, **options):
        run.warnings = cli("import", source, store, "run@1", *flags, **options).stderr
        cli("export", store, "run@1", tmp_path / "out", **options)
        return tmp_path / "out"

    return run


@pytest.fixture
def stored_tensors(cli, store, tmp_path):
    """The imported tensors, under the names that the checkpoint gives them."""

    def read():
        cli("export", store, "run@1", tmp_path / "all.safetensors")
        return tensors_in(tmp_path / "all.safetensors")

    return read


def raw_bytes(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist() if t.numel() else [])
        for name, t in tensors.items()
    }


def test_every_dtype_comes_back_with_scalars_and_empty_tensors(cli, store, tmp_path):
    names = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
        float64 complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz
        float4_e2m1fn_x2"""
    torch.manual_seed(0)
    tensors = {}
    for name in names.split():
        dtype = getattr(torch, name)
        noise = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize))
        tensors[f"t.{name}"] = noise.to(torch.uint8).view(dtype)
        if "float4" not in name:
            tensors[f"t.{name}.scalar"] = tensors[f"t.{name}"][0, 0].clone()
            tensors[f"t.{name}.empty"] = torch.empty(2, 0, 3, dtype=dtype)
    source = tmp_path / "all.safetensors"
    save_file(tensors, source)
    cli("import", source, store, "run@1")

    cli("export", store, "run@1", tmp_path / "same.safetensors")
    assert (tmp_path / "same.safetensors").read_bytes() == source.read_bytes()
    cli("export", store, "run@1", tmp_path / "renamed.safetensors", "--strip", "t.")
    wanted = {name[2:]: tensor for name, tensor in tensors.items()}
    assert raw_bytes(load_file(tmp_path / "renamed.safetensors")) == raw_bytes(wanted)


def test_an_unaligned_file_with_narrow_dtypes_comes_back_byte_for_byte(round_trip, tmp_path):
    six, four = 3 << 20, (5 << 19) + 3
    header = {
        "wide": described("F32", [1], six + four, six + four + 4),
        'näme "\n/': described("F6_E2M3", [4, 1 << 20], 0, six),
        "odd rows": described("F4", [2, four], six, six + four),
        "__metadata__": {"note": "\0 ☃"},
    }
    content = by_hand(header, np.random.default_rng(0).bytes(six + four + 4))
    out = round_trip(write(tmp_path / "my weights.SafeTensors", content))
    assert tree(out) == {"model.safetensors": (content, False)}


def test_a_file_without_tensors_keeps_its_metadata(round_trip, tmp_path):
    content = by_hand({"__metadata__": {"k": "v"}})
    out = round_trip(write(tmp_path / "adapter_model.safetensors", content))
    assert tree(out) == {"adapter_model.safetensors": (content, False)}


def test_a_sharded_folder_comes_back_byte_for_byte(round_trip, stored_tensors, tmp_path):
    source = write_folder(tmp_path / "my model", sharded_model())
    assert tree(round_trip(source)) == tree(source)
    assert set(stored_tensors()) == {"encoder.a", "encoder.b", "llm.a", "llm.step"}


def test_an_index_brings_its_shards_and_nothing_else(round_trip, tmp_path):
    source = write_folder(tmp_path / "model", sharded_model())
    out = round_trip(INDEX, cwd=source)
    (source / "config.json").unlink()
    assert tree(out) == tree(source)


def test_an_index_saved_by_a_windows_editor_is_read(round_trip, stored_tensors, tmp_path):
    index = '{\r\n"weight_map": {"w": "./Part 1.SAFETENSORS"},\r\n"metadata": {}\r\n}\r\n'
    files = {INDEX.upper(): "\ufeff" + index, "Part 1.SAFETENSORS": {"w": values(1)}}
    out = round_trip(write_folder(tmp_path / "model", files))
    assert (out / INDEX.upper()).read_bytes() == index.encode()
    assert stored_tensors() == frozen({"w": values(1)})


def test_weights_in_several_folders_are_named_by_folder(round_trip, stored_tensors, tmp_path):
    files = {
        "model_index.json": "{}",
        "text_encoder/model.safetensors": {"w": values(1)},
        "text_encoder_2/model.safetensors": {"w": values(2)},
        "unet/diffusion_pytorch_model.safetensors": {"w": values(3)},
        "unet/diffusion_pytorch_model.fp16.safetensors": {"w": values(4)},
    }
    source = write_folder(tmp_path / "pipeline", {f"v1/{k}": v for k, v in files.items()})
    assert tree(round_trip(source)) == tree(source)
    assert stored_tensors() == frozen(
        {
            "text_encoder/w": values(1),
            "text_encoder_2/w": values(2),
            "unet/w": values(3),
            "unet/diffusion_pytorch_model.fp16.safetensors/w": values(4),
        }
    )


def test_only_a_copy_that_clashes_with_the_model_is_renamed(round_trip, stored_tensors, tmp_path):
    files = {
        **sharded_model(),
        "consolidated.safetensors": {"llm.a": values(5), "own": values(6)},
        "adapter_model.safetensors": {"lora_A": values(7)},
        "._adapter_model.safetensors": b"\0\5\x16\7",
    }
    source = write_folder(tmp_path / "model", files)
    assert tree(round_trip(source)) == tree(source)
    assert "start with 'consolidated.safetensors/'" in round_trip.warnings
    stored = stored_tensors()
    wanted = {
        "llm.a": values(3),
        "consolidated.safetensors/llm.a": values(5),
        "consolidated.safetensors/own": values(6),
        "lora_A": values(7),
    }
    assert {name: stored[name] for name in wanted} == frozen(wanted)


def test_neither_of_two_equals_keeps_a_name_they_share(round_trip, stored_tensors, tmp_path):
    files = {"a.safetensors": {"w": values(1)}, "b.safetensors": {"w": values(2)}}
    round_trip(write_folder(tmp_path / "model", files))
    assert stored_tensors() == frozen({"a.safetensors/w": values(1), "b.safetensors/w": values(2)})


def test_another_tools_folder_comes_back_byte_for_byte(round_trip, tmp_path):
    noise = np.random.default_rng(0).bytes
    files = {
        "latest": "global_step10",
        "zero_to_fp32.py": "#!/usr/bin/env python\n",
        "global_step10/mp_rank_00_model_states.pt": noise((3 << 20) + 1),
        "global_step10/zero_pp_rank_0_mp_rank_00_optim_states.pt": noise(1 << 20),
        "global_step10/.done": "",
        "odd/new\nline é": "text",
        os.fsdecode(b"odd/latin-1 \xe9"): "text",
    }
    source = write_folder(tmp_path / "deepspeed", files)
    (source / "zero_to_fp32.py").chmod(0o755)
    (source / "logs" / "empty").mkdir(parents=True)
    assert tree(round_trip(source)) == tree(source)


def test_a_raw_import_parses_nothing_and_skips_nothing(round_trip, tmp_path):
    files = {"model.safetensors": POINTER, INDEX: "\ufeff{", ".git/HEAD": "ref"}
    source = write_folder(tmp_path / "clone", files)
    assert tree(round_trip(source, "--raw")) == tree(source)


def test_git_files_are_left_out_and_unfetched_extras_are_named(round_trip, tmp_path):
    files = {"model.safetensors": {"w": values(1)}, "tf_model.h5": POINTER, ".git/HEAD": "ref"}
    out = round_trip(write_folder(tmp_path / "clone", files))
    assert set(tree(out)) == {"model.safetensors", "tf_model.h5"}
    assert "clone/.git" in round_trip.warnings
    assert "tf_model.h5 is a Git LFS pointer" in round_trip.warnings


def test_links_into_a_cache_are_followed(round_trip, tmp_path):
    real = write_folder(tmp_path / "real", {**sharded_model(), "extra/vocab.txt": "a\n"})
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for path in real.iterdir():
        (snapshot / path.name).symlink_to(f"../real/{path.name}")
    out = round_trip(snapshot)
    assert tree(out) == tree(real)
    assert not any(path.is_symlink() for path in out.rglob("*"))


def test_a_store_inside_the_source_is_left_out(cli, tmp_path):
    source = write_folder(tmp_path / "work", {"notes.txt": "a"})
    cli("import", ".", "ckpts", "run@1", cwd=source)
    assert "it is the store" in cli("import", ".", "ckpts", "run@2", cwd=source).stderr
    cli("export", source / "ckpts", "run@2", tmp_path / "out")
    assert set(tree(tmp_path / "out")) == {"notes.txt"}
    assert "is the store itself" in cli.fails("import", "ckpts", "ckpts", "run@3", cwd=source)


def test_more_files_than_descriptors(round_trip, tmp_path):
    source = write_folder(tmp_path / "many", {f"{i % 7}/{i}": str(i) for i in range(400)})
    out = round_trip(
        source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
    )
    assert tree(out) == tree(source)


def test_an_attachment_is_kept_unparsed_under_its_own_name(cli, store, add, tmp_path):
    add("run@1")
    files = {
        "scores.json": json.dumps({"f1": 0.5}),
        "part.safetensors": b"cut",
        INDEX: index_of({}),
    }
    results = write_folder(tmp_path / "results", files)
    cli("attach", store, "run@1", ".", cwd=results)
    cli("export", store, "run@1", tmp_path / "out", "--attachment", "results")
    assert tree(tmp_path / "out") == tree(results)
