"""Averaged exports, compared with the mean that PyTorch takes in float64."""

import copy
import subprocess

import chunkpoint
import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny_models import TEXT, gpt2, llama, mixtral

pytestmark = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")


def rounded_once(exact, dtype):
    """PyTorch goes from float64 to 16 bits through float32."""
    if dtype not in (torch.float16, torch.bfloat16):
        return exact.to(dtype)
    near = exact.float()
    bits = near.view(torch.int32) - (near.abs() > exact.abs()).int()
    return (bits | (near != exact).int()).view(torch.float32).to(dtype)


def mean(states, dtype=None):
    def of(tensors):
        if not (tensors[0].is_floating_point() or tensors[0].is_complex()):
            return tensors[0]
        wide = torch.complex128 if tensors[0].is_complex() else torch.float64
        exact = sum(each.to(wide) for each in tensors) / len(tensors)
        return rounded_once(exact, dtype or tensors[0].dtype)

    return {name: of([state[name] for state in states]) for name in states[0]}


def same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def shake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return copy.deepcopy(model.state_dict())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def saved(run, states):
    for step, state in enumerate(states, 1):
        run.save(step, state).wait()
    return states


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_the_mean_is_rounded_once_to_the_dtype_that_is_written(dtype, run, out):
    kinds = torch.float16, torch.bfloat16, torch.float32, torch.float64

    def state():
        tensors = {str(kind): torch.randn(37, 131).to(kind) for kind in kinds}
        edges = {"none": torch.empty(0, 3), "scalar": torch.randn(())}
        return {**tensors, **edges, "large": torch.full((3,), 60000.0).half()}

    states = saved(run, [state() for _ in range(3)])
    run.export(1, out, average=[2, "run@3"], dtype=dtype)
    same(load_file(out), mean(states, dtype))


def test_a_tensor_larger_than_the_window_is_averaged_however_it_was_cut(run, store, command, out):
    first = torch.randn(4099, 4101).bfloat16()
    states = [{"a": first[0].clone(), "w": w, "z": w[1].clone()} for w in (first, first.flip(0))]
    run.save(1, states[0]).wait()
    whole = states[1]["w"]
    columns = [
        chunkpoint.Shard(whole[:, at : at + 1500], whole.shape, offset=(0, at))
        for at in (0, 1500, 3000)
    ]
    with chunkpoint.open(store, "other") as other:
        other.save(7, {**states[1], "w": columns})
    command("export", store, "run@1", out, "--average", "other@7")
    same(
        load_file(out),
        {n: ((t.float() + states[1][n]) / 2).bfloat16() for n, t in states[0].items()},
    )


def test_complex_numbers_signed_zeros_and_nan_come_through(run, out):
    odd = torch.tensor([-0.0, torch.inf, torch.nan])
    states = saved(run, [{"c": torch.randn(9, dtype=torch.cfloat), "odd": odd} for _ in range(2)])
    with pytest.warns(chunkpoint.CheckpointWarning, match="'odd' holds NaN"):
        run.export(1, out, average=2)
    got = load_file(out)
    torch.testing.assert_close(got, mean(states), rtol=0, atol=0, equal_nan=True)
    assert got["odd"][0].signbit()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": torch.ones(3, 2), "b": torch.ones(1)}, r"'a' has the shape \[3, 2\], but \[2, 3\]"),
        ({"a": torch.ones(2, 3).half(), "b": torch.ones(1)}, "'a' is F16, but F32 in run@1"),
        ({"a": torch.ones(2, 3)}, "it lacks 'b'"),
        ({"a": torch.ones(2, 3), "b": torch.ones(1), "c": torch.ones(1)}, "it has 'c'"),
    ],
)
@pytest.mark.parametrize("name", ["new/folder", "new/file.pt"])
def test_checkpoints_that_do_not_fit_are_refused_unwritten(other, message, name, run, tmp_path):
    saved(run, [{"a": torch.ones(2, 3), "b": torch.ones(1)}, other])
    with pytest.raises(chunkpoint.InvalidError, match=f"cannot average run@2: {message}"):
        run.export(1, tmp_path / name, average=2)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_only_the_chosen_tensors_must_fit(run, out):
    saved(run, [{"m": {"w": torch.ones(2) * n}, "x": torch.ones(n)} for n in (1, 2)])
    run.export(1, out, average=run.checkpoint(2), only="m.", strip="m.")
    same(load_file(out), {"w": torch.full((2,), 1.5)})


def test_a_checkpoint_that_is_named_twice_counts_twice_and_says_so(run, out):
    states = saved(run, [{"w": torch.randn(5)} for _ in range(2)])
    with pytest.warns(chunkpoint.CheckpointWarning, match="run@2 counts in the average each time"):
        run.export("latest", out, average=(step for step in (1, 2)))
    same(load_file(out), mean([*states, states[1]]))


def test_integers_come_from_the_first_checkpoint_with_a_warning_if_more_than_counters_differ(
    run, out
):
    def state(n):
        return {"count": torch.tensor(n), "ids": torch.arange(4), "mask": torch.arange(4) < n}

    states = saved(run, [state(1), state(3)])
    run.export(2, out, average=1, only=["count", "ids"])
    with pytest.warns(chunkpoint.CheckpointWarning, match="took 'mask' from run@2 alone"):
        run.export(2, out, average=1, overwrite=True)
    same(load_file(out), states[1])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
def test_quantized_weights_are_kept_if_they_agree_and_refused_if_not(dtype, run, out):
    def state(code, bias):
        weight = torch.full((2, 4), code).to(dtype)
        return {
            "fc.weight": weight,
            "fc.weight_scale": torch.ones(2),
            "fc.bias": torch.ones(2) * bias,
        }

    saved(run, [state(1, 1), state(1, 2), state(2, 2)])
    with pytest.raises(chunkpoint.InvalidError, match=r"'fc\.weight' .*quantized"):
        run.export(1, out, average=[2, 3])
    assert not out.exists()
    run.export(1, out, average=2)
    same(load_file(out), state(1, 1.5))


def test_sparse_tensors_with_other_indices_are_refused(run, tmp_path):
    saved(run, [{"s": torch.eye(3).roll(n, 0).to_sparse()} for n in (0, 1)])
    with pytest.raises(chunkpoint.InvalidError, match=r"indices.*sparse"):
        run.export(1, tmp_path / "out.pt", average=2)


@pytest.mark.parametrize("make", [lambda: llama(tie_word_embeddings=True), mixtral])
def test_a_model_is_averaged_with_the_import_that_it_was_tuned_from(
    make, run, store, command, tmp_path
):
    model = make()
    model.save_pretrained(tmp_path / "base", max_shard_size="8KB")
    command("import", tmp_path / "base", store, "base@0")
    states = [copy.deepcopy(model.state_dict())]
    model.model.layers[0].requires_grad_(False)
    for step in (1, 2):
        states.append(shake(model))
        run.save(step, {"model": chunkpoint.Trainable(model)}, base="base@0")
    run.export(2, tmp_path / "out", average=[1, "base@0"], max_shard_size="6KB")
    same(type(model).from_pretrained(tmp_path / "out").state_dict(), mean(states))


def test_files_that_were_imported_under_different_names_are_averaged(store, command, tmp_path):
    states = [{"w": torch.randn(4)} for _ in range(2)]
    for name, state in zip("ab", states, strict=True):
        save_file(state, tmp_path / f"{name}.safetensors")
        command("import", tmp_path / f"{name}.safetensors", store, f"{name}@0")
    command("export", store, "a", tmp_path / "out", "--average", "b")
    same(load_file(tmp_path / "out/model.safetensors"), mean(states))


def test_an_average_goes_to_s3(run, s3_store):
    states = saved(run, [{"i": torch.arange(3), "w": torch.randn(600, 1000)} for _ in range(2)])
    run.export(1, f"{s3_store}/mean.safetensors", average=2)
    same(chunkpoint.load(f"{s3_store}/mean.safetensors"), mean(states))


def test_pytorchs_formats_hold_the_mean_of_the_whole_state_and_the_first_ones_counts(
    run, store, command, tmp_path
):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    models, moments = [], []
    for step in (1, 2, 3):
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
        models.append(shake(model))
        moments.append({"m": optimizer.state[model[0].weight]["exp_avg"].clone()})
        own = chunkpoint.PerRank(torch.ones(2) * step)
        state = {"model": model, "optim": optimizer, "rng": chunkpoint.RNG, "step": step}
        run.save(step, {**state, "own": own, "array": np.ones(2) * step}).wait()

    command(
        "export", store, "run@3", tmp_path / "out.pt", "--average", "run@1", "--average", "run@2"
    )
    got = torch.load(tmp_path / "out.pt")
    same(got["model"], mean(models[::-1]))
    same({"m": got["optim"]["state"][0]["exp_avg"]}, mean(moments))
    assert got["step"] == got["optim"]["state"][0]["step"] == 3
    assert got["own"][0].tolist() == got["array"].tolist() == [2, 2]

    run.export(3, tmp_path / "dcp", format="dcp", only="model.", dtype="bf16", average=[1, 2])
    expected = mean(models[::-1], torch.bfloat16)
    into = {"model": {name: torch.zeros_like(tensor) for name, tensor in expected.items()}}
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.load(into, checkpoint_id=tmp_path / "dcp")
    same(into["model"], expected)


def test_adapters_are_averaged_tensor_by_tensor_unless_they_are_scaled_differently(run, tmp_path):
    states, base = [], llama()
    for step, alpha in enumerate([8, 8, 16], 1):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(lora_alpha=alpha))
        shake(model)
        states.append(peft.get_peft_model_state_dict(model))
        run.save(step, chunkpoint.Trainable(model))
    run.export(1, tmp_path / "out", average=2)
    same(load_file(tmp_path / "out/adapter_model.safetensors"), mean(states[:2]))
    with pytest.raises(chunkpoint.InvalidError, match="another lora_alpha"):
        run.export(1, tmp_path / "other", average=3)


def test_a_checkpoint_that_does_not_exist_is_named(run, store, command, out, capfd):
    saved(run, [{"w": torch.ones(1)}])
    with pytest.raises(subprocess.CalledProcessError):
        command("export", store, "run@1", out, "--average", "run@9")
    assert "9" in capfd.readouterr().err and not out.exists()


@pytest.mark.parametrize("name", ["out", "out.pt"])
def test_nan_is_refused_in_an_average_and_warned_of_once_otherwise(name, run, tmp_path):
    saved(
        run,
        [{k: torch.tensor([1, v]) for k in "ab"} | {"c": torch.ones(1)} for v in (1.0, torch.nan)],
    )
    for first, other in ((1, 2), (2, 1)):
        with pytest.raises(chunkpoint.InvalidError, match="'a' holds NaN in run@2"):
            run.export(first, tmp_path / name, average=other)
    assert not (tmp_path / name).exists()
    run.export(2, tmp_path / name, average=1, only="c")
    with pytest.warns(chunkpoint.CheckpointWarning) as caught:
        run.export(2, tmp_path / name, overwrite=True)
    assert ["'a' and 1 more hold NaN" in str(each.message) for each in caught] == [True]


def test_models_are_averaged_only_if_their_configs_read_the_tensors_alike(
    run, store, command, tmp_path
):
    def changed(**settings):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | settings))

    heads = changed(num_attention_heads=4, num_key_value_heads=4)
    heads.save_pretrained(tmp_path / "heads")
    command("import", tmp_path / "heads", store, "imported@1")
    swept = llama(attention_dropout=0.3, use_cache=False, initializer_range=0.1)
    tied, deep = llama(tie_word_embeddings=True), changed(num_hidden_layers=3)
    models = [llama(), swept, llama(rms_norm_eps=0.1), heads, gpt2(), tied, deep]
    for step, model in enumerate(models, 1):
        with chunkpoint.open(store, f"run{step}") as other:
            other.save(1, {"model": model})
    out = tmp_path / "out"
    for other, destination, message in [
        ("run4@1", out, r"its head_dim is 4, but 8 in run1@1"),
        ("run4@1", tmp_path / "out.pt", "head_dim"),
        ("imported@1", out, "head_dim"),
        ("run5@1", out, 'its model_type is "gpt2", but "llama"'),
        ("run6@1", out, "its tie_word_embeddings is true"),
        ("run7@1", out, "layers.2.*the models differ"),
    ]:
        with pytest.raises(chunkpoint.InvalidError, match=message):
            run.export("run1@1", destination, average=other)
    run.export("run1@1", out, average="run2@1")
    with pytest.warns(chunkpoint.CheckpointWarning, match="differ in rms_norm_eps$"):
        run.export("run1@1", out, average=["run2@1", "run3@1"], overwrite=True)
    same(load_file(out / "model.safetensors"), mean([each.state_dict() for each in models[:3]]))
