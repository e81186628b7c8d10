"""Selecting, renaming, casting and sharding on export, and what it does to its destination."""

import json
import resource
import signal

import numpy as np
import pytest
import torch
from model_files import (
    INDEX,
    frozen,
    metadata_in,
    sharded_model,
    tensors_in,
    tree,
    values,
    write,
    write_folder,
)
from safetensors.torch import load_file, save_file

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def imported(cli, store, tmp_path):
    """Imports a folder of these files as run@1, and returns the folder."""

    def run(files):
        source = write_folder(tmp_path / "source", files)
        cli("import", source, store, "run@1")
        return source

    return run


def sharded_tensors(folder, index=INDEX):
    """Reads a model through its index, which must agree with the shards."""
    index = json.loads((folder / index).read_text())
    shards = {file: tensors_in(folder / file) for file in index["weight_map"].values()}
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    tensors = {name: shards[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(len(t[2]) for t in tensors.values())
    return tensors


def test_shards_merge_into_one_file_and_what_is_lost_is_named(cli, store, imported, tmp_path):
    source = imported(sharded_model())
    merged = tmp_path / "new" / "folder" / "All.SAFETENSORS"
    warnings = cli("export", store, "run", merged).stderr
    first, second = sorted(source.glob("*.safetensors"))
    assert tensors_in(merged) == tensors_in(first) | tensors_in(second)
    assert metadata_in(merged) == metadata_in(first)
    assert "'config.json'" in warnings and f"'from' of {second.name}" in warnings


def test_one_part_comes_out_stripped_with_the_config(cli, store, imported, out):
    imported(sharded_model())
    report = cli.json("export", store, "run", out, "--only", "encoder.", "--strip", "encoder.")
    assert set(tree(out)) == {"config.json", "model.safetensors"}
    assert tensors_in(out / "model.safetensors") == frozen({"a": values(1), "b": values(2)})
    assert metadata_in(out / "model.safetensors")["format"] == "pt"
    sizes = {str(path): path.stat().st_size for path in out.iterdir()}
    assert {row["path"]: row["bytes"] for row in report["files"]} == sizes


def test_several_prefixes_keep_the_shards_and_get_a_new_index(cli, store, imported, out):
    source = imported(sharded_model())
    cli("export", store, "run", out, "--only", "encoder.b", "--only", "llm.a", "--dtype", "f16")
    assert set(tree(out)) == set(tree(source))
    halves = {"encoder.b": values(2).astype("f2"), "llm.a": values(3).astype("f2")}
    assert sharded_tensors(out) == frozen(halves)


def test_one_folder_of_a_pipeline_is_selected_by_its_name(cli, store, imported, out, tmp_path):
    imported({f"{part}/model.safetensors": {"w": values(len(part))} for part in ("unet", "vae")})
    cli("export", store, "run", out, "--only", "vae/")
    assert set(tree(out)) == {"vae", "vae/model.safetensors"}
    assert tensors_in(out / "vae/model.safetensors") == frozen({"w": values(3)})
    single = tmp_path / "unet.safetensors"
    cli("export", store, "run", single, "--only", "unet/", "--strip", "unet/")
    assert tensors_in(single) == frozen({"w": values(4)})


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("out", ["--only=ema.", "--only=x."], "'x.'; the top-level prefixes are 'ema.', 'w'"),
        ("out", ["--strip=ema."], "'ema.w' and 'w' collide"),
        ("out", ["--strip=w"], "leaves tensor 'w' without a name"),
        ("out.safetensors", ["--max-shard-size=1GB"], "export to a folder"),
    ],
)
def test_options_that_cannot_be_met(cli, store, imported, tmp_path, name, flags, cause):
    imported({"model.safetensors": {"ema.w": values(1), "ema.z": values(2), "w": values(3)}})
    assert cause in cli.fails("export", store, "run", tmp_path / name, *flags)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("model", {"a", "b", "_ema.c", ".d"}),
        ("model.", {"a", "model/b", "model_ema.c", ".d"}),
    ],
)
def test_a_separator_after_the_stripped_prefix_goes_with_it(
    cli, store, imported, out, prefix, names
):
    stored = ["model.a", "model/b", "model_ema.c", "model..d"]
    imported({"model.safetensors": {name: values(1) for name in stored}})
    cli("export", store, "run", out, "--strip", prefix)
    assert set(tensors_in(out / "model.safetensors")) == names


def test_a_cast_leaves_the_steps_of_an_optimizer_exact(cli, store, imported, out):
    count = np.array(70001, np.float32)
    kept = {"optim.state.w.step": count}
    cast = {"scale": np.array(0.5, np.float32), "time.step": values(1)}
    imported({"model.safetensors": kept | cast})
    cli("export", store, "run", out, "--dtype", "f16")
    halves = {name: array.astype("f2") for name, array in cast.items()}
    assert tensors_in(out / "model.safetensors") == frozen(kept | halves)


def test_a_strip_that_matches_nothing_is_pointed_out(cli, store, imported, out):
    imported(sharded_model())
    assert "nothing was stripped" in cli("export", store, "run", out, "--strip", "modle.").stderr


@pytest.mark.parametrize(
    ("stem", "index"), [("model", INDEX), ("model.fp16", "model.safetensors.index.fp16.json")]
)
def test_shards_stay_within_the_size_unless_one_tensor_is_larger(
    cli, store, imported, out, stem, index
):
    tensors = {"a": values(1, 100), "b": values(2, 150), "c": values(3, 900), "d": values(4, 1)}
    imported({f"{stem}.safetensors": tensors})
    cli("export", store, "run", out, "--max-shard-size", "1000")
    shards = [out / f"{stem}-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert [sorted(tensors_in(shard)) for shard in shards] == [["a", "b"], ["c"], ["d"]]
    assert metadata_in(shards[2]) == {"format": "pt", "from": f"{stem}.safetensors"}
    assert sharded_tensors(out, index) == frozen(tensors)


def hard_floats():
    """Every 16-bit value, the ties between them with their neighbours, and random bits."""
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16)
    f16, bf16 = every.view(torch.float16), every.clone().view(torch.bfloat16)
    ties = torch.cat([(t[:-1].double() + t[1:].double()) / 2 for t in (f16, bf16)])

    def around(t):
        return torch.cat([t, t.nextafter(t * 2), t.nextafter(t * 0)])

    noise = torch.frombuffer(bytearray(np.random.default_rng(0).bytes(1 << 20)), dtype=torch.uint8)
    f32 = torch.cat([around(ties.float()), noise.view(torch.float32)])
    f32_ties = (f32.double() + f32.nextafter(f32 * 2).double()) / 2
    f64 = torch.cat([around(ties), f32_ties, noise.view(torch.float64)])
    just_above_a_tie = torch.tensor(1 + 2**-8 + 2**-40, dtype=torch.float64)
    if just_above_a_tie.bfloat16() == 1:  # This torch rounds twice, so is no guide near a tie.
        f64 = f32.double()
    return {"f16": f16, "bf16": bf16, "f32": f32, "f64": f64}


def test_casts_give_what_torch_gives(cli, store, tmp_path):
    floats = {**hard_floats(), "scalar": torch.tensor(0.1), "empty": torch.empty(0, 2)}
    others = {"int": torch.arange(5), "fp8": torch.ones(3).to(torch.float8_e4m3fn)}
    save_file(floats | others, tmp_path / "in.safetensors")
    cli("import", tmp_path / "in.safetensors", store, "run@1")
    for flag, dtype in FLOATS.items():
        cli("export", store, "run", tmp_path / f"{flag}.safetensors", "--dtype", flag)
        got = load_file(tmp_path / f"{flag}.safetensors")
        for name, tensor in floats.items():
            wanted = tensor.to(dtype)
            torch.testing.assert_close(got[name], wanted, rtol=0, atol=0, equal_nan=True)
            numbers = ~wanted.isnan()
            assert torch.equal(got[name].signbit()[numbers], wanted.signbit()[numbers])
        for name, tensor in others.items():
            assert got[name].dtype == tensor.dtype and got[name].tolist() == tensor.tolist()


def test_a_lone_file_comes_back_as_a_file_or_inside_a_folder(cli, store, tmp_path):
    cli("import", write(tmp_path / "last.pt", "state"), store, "run@1")
    (tmp_path / "there.pt").mkdir()
    places = {"copy.PT": "copy.PT", "out": "out/last.pt", "there.pt": "there.pt/last.pt"}
    for destination, file in places.items():
        cli("export", store, "run", destination, cwd=tmp_path)
        assert (tmp_path / file).read_text() == "state"
    assert "has no tensors" in cli.fails("export", store, "run", tmp_path / "x.safetensors")


def test_a_name_that_promises_another_format_is_refused(cli, store, imported, out):
    imported({"model.safetensors": {"w": values(1)}})
    cases = [(f"m.{e}",) for e in ("gguf", "NPZ", "Onnx", "h5", "tar", "tar.gz", "zip", "dcp")]
    cases += [("m.gguf", f"--format={name}") for name in ("safetensors", "pt", "dcp")]
    cases += [("m.pt", "--format=safetensors"), ("m.pt", "--format=dcp")]
    cases += [("m.safetensors", "--format=pt"), ("m.safetensors", "--format=dcp")]
    for name, *flags in cases:
        line = cli.fails("export", store, "run", out / name, *flags)
        assert f"not the format .{name.rpartition('.')[2]}" in line
    assert not out.exists()


def test_a_folder_may_have_dots_in_its_name(cli, store, imported, out):
    imported({"model.safetensors": {"w": values(1)}})
    for name in ("model-v1.5", "llama-3.1", "Qwen2.5-0.5B", "sft.best", "a.zip/b", "asked.onnx/"):
        cli("export", store, "run", f"{out}/{name}")
        assert (out / name / "model.safetensors").is_file()


def test_a_lone_file_does_not_take_another_formats_ending(cli, store, tmp_path):
    cli("import", write(tmp_path / "a.gguf", "weights" * 10), store, "run@1")
    assert "not the format .onnx" in cli.fails("export", store, "run", tmp_path / "b.onnx")
    cli("export", store, "run", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_text() == "weights" * 10


def test_a_file_is_replaced_only_when_asked(cli, store, imported, tmp_path):
    source = imported({"model.safetensors": {"w": values(1)}})
    path = write(tmp_path / "out" / "x.safetensors", "precious")
    assert f"{path} already exists" in cli.fails("export", store, "run", path)
    assert tree(path.parent) == {path.name: (b"precious", False)}
    cli("export", store, "run", path, "--overwrite")
    assert tree(path.parent) == {path.name: tree(source)["model.safetensors"]}


def test_overwriting_removes_other_forms_of_the_same_model_only(cli, store, imported, out):
    source = imported(sharded_model())
    bystanders = {"notes.txt": "mine", "model.fp16.safetensors": "mine"}
    write_folder(out, {**bystanders, "model.safetensors": "stale"})
    before = tree(out)
    assert "model.safetensors already exists" in cli.fails("export", store, "run", out)
    assert tree(out) == before

    cli("export", store, "run", out, "--overwrite")
    assert tree(out) == tree(source) | {name: before[name] for name in bystanders}
    cli("export", store, "run", ".", "--overwrite", "--max-shard-size", "1GB", cwd=out)
    assert set(tree(out)) == {*bystanders, "config.json", "model.safetensors"}


def test_a_file_where_the_folder_should_be_is_never_removed(cli, store, imported, out):
    imported(sharded_model())
    write(out, "precious")
    assert "where a folder is needed" in cli.fails("export", store, "run", out, "--overwrite")
    assert out.read_text() == "precious"


def test_damage_found_midway_leaves_the_destination_as_it_was(cli, store, imported, out):
    imported({"model.safetensors": {"w": values(1, 1 << 20)}, "config.json": "new"})
    pack = max(store.rglob("*"), key=lambda path: path.stat().st_size)
    damaged = bytearray(pack.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    pack.chmod(0o644)
    pack.write_bytes(damaged)
    write(out / "config.json", "old")
    for destination in (out, out / "new" / "folder", out / "x.safetensors"):
        assert "damaged" in cli.fails("export", store, "run@1", destination, "--overwrite")
        assert tree(out) == {"config.json": (b"old", False)}


def test_a_file_that_does_not_fit_leaves_nothing(cli, store, imported, out):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))

    imported({"model.safetensors": {"w": values(1, 200_000)}})
    out.mkdir()
    line = cli.fails("export", store, "run", out / "new", preexec_fn=limit_file_size)
    assert "new/model.safetensors: File too large" in line
    assert tree(out) == {}


def test_a_cast_changes_only_the_dtypes_in_a_config(cli, store, imported, out):
    config = (
        '\ufeff{"torch_dtype" :\r\n"%s", "limit": Infinity, "eps": 1e-05, "text": {"dtype":"%s"},'
        ' "ssm_dtype": "float32", "packed": {"dtype": "int8"}}'
    )
    imported(
        {"model.safetensors": {"w": values(1)}, "config.json": config % ("float32", "float64")}
    )
    cli("export", store, "run", out, "--dtype", "bf16")
    assert (out / "config.json").read_bytes().decode() == config % ("bfloat16", "bfloat16")


def test_a_config_changes_only_with_the_weights_that_it_describes(cli, store, imported, out):
    weights = {"w": values(1)}
    folders = {
        "cast": {"model.safetensors": weights},
        "variant": {"model.ema.safetensors": weights},
        "unchosen": {"model.safetensors": weights},
        "integers": {"model.safetensors": {"w": np.arange(3)}},
        "pickled": {"pytorch_model.bin": "kept as a file", "head.safetensors": weights},
        "adapted": {"adapter_model.safetensors": {"w": values(1).astype("f8")}},
        "empty": {},
    }
    config = {"config.json": '{"dtype": "float32"}'}
    files = {f"{n}/{path}": data for n in folders for path, data in (folders[n] | config).items()}
    imported({**files, **config, "model.safetensors": weights})
    chosen = [f"--only={name}/" for name in folders.keys() - {"unchosen", "empty"}]
    cli("export", store, "run", out, "--dtype", "f16", *chosen)
    changed = {path.parent for path in out.rglob("config.json") if "float16" in path.read_text()}
    assert changed == {out / "cast", out / "variant"}


def test_a_cast_reaches_the_parts_of_a_config_and_no_other_setting(cli, store, imported, out):
    config = {
        "model_type": "pair",
        "note": '"dtype": "float32" }',
        "cache": {"dtype": "float32"},
        "text_config": {"model_type": "left", "torch_dtype": None},
        "vision_config": {"model_type": "right", "sizes": [{"dtype": "float32"}]},
        "quantization_config": None,
    }
    imported({"model.safetensors": {"w": values(1)}, "config.json": json.dumps(config, indent=2)})
    cli("export", store, "run", out, "--dtype", "f16")
    config["dtype"] = config["vision_config"]["dtype"] = "float16"
    config["text_config"]["torch_dtype"] = "float16"
    assert json.loads((out / "config.json").read_text()) == config


def test_only_the_quantized_folder_of_a_pipeline_refuses_a_cast(cli, store, imported, out):
    config = '{"text_config": {"quantization_config": {"quant_method": "awq"}}}'
    weights = {f"{part}/model.safetensors": {"w": values(1)} for part in ("text", "vae")}
    imported({**weights, "text/config.json": config})
    refusal = cli.fails("export", store, "run", out, "--dtype", "f16")
    assert "'text/w', which belongs to a quantized model" in refusal and not out.exists()
    cli("export", store, "run", out, "--dtype", "f16", "--only", "vae/")
    assert (out / "text/config.json").read_text() == config


def test_a_format_that_does_not_fit_is_refused(cli, store, imported, out):
    def refusal(destination, *flags, status=1):
        return cli.fails("export", store, "run", destination, *flags, status=status)

    imported({"model.safetensors": {"w": values(1)}})
    assert "'onnx' is not" in refusal(out, "--format", "onnx", status=2)
    assert "--max-shard-size" in refusal(f"{out}.pt", "--max-shard-size", "1GB", status=2)
    assert "not saved from a transformers or PEFT model" in refusal(out, "--format", "peft")
    assert "needs a folder" in refusal(f"{out}.safetensors", "--format", "transformers")
    assert not out.exists()
