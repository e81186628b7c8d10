"""Loading by name: selecting, renaming, casting, and what does not fit."""

import re

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint import MismatchError
from safetensors.torch import load_file, save_file
from states import assert_same, assert_same_weights, mlp
from torch import nn


def speech(seed):
    return nn.ModuleDict({"encoder": mlp(seed), "llm": mlp(seed + 1), "projector": mlp(seed + 2)})


def test_only_selects_by_several_prefixes(run):
    run.save(1, {"model": speech(0), "step": 1})
    tree = run.load(only=["model.encoder.0.", "model.llm.2.b"])
    assert list(tree) == ["model"]
    assert list(tree["model"]) == ["encoder.0.weight", "encoder.0.bias", "llm.2.bias"]

    other = speech(10)
    assert run.load(into={"model": other}, only=["model.encoder.", "model.llm."]) == ([], [])
    assert_same_weights(other["llm"], mlp(1))
    assert_same_weights(other["projector"], mlp(12))
    with pytest.raises(
        chunkpoint.NotFoundError, match=r"starts with 'decoder'; it has model, step"
    ):
        run.load(only="decoder")


@pytest.mark.parametrize(
    "rename",
    [
        {"model.llm.": ""},
        [("model.other.", "x"), (re.compile(r"^.*\.(\d)"), r"\1")],
        lambda name: name.split(".", 2)[2],
    ],
)
def test_rename_by_rules_or_by_a_function(run, rename):
    run.save(1, {"model": speech(0)})
    part = mlp(9)
    run.load(into=part, only="model.llm.", rename=rename)
    assert_same_weights(part, mlp(1))
    assert_same(run.load(only="model.llm.", rename=rename), dict(mlp(1).state_dict()))


def test_renaming_can_drop_a_name_but_not_join_two(run):
    run.save(1, {"a": np.ones(1), "b": np.zeros(1)})
    assert list(run.load(rename={"a": "c"}.get)) == ["c"]
    with pytest.raises(MismatchError, match='"a" and "b" the one name "b"'):
        run.load(rename={"a": "b"})


def test_a_resume_renames_the_parameters_in_the_optimizer_too(run):
    old, new = mlp(0), mlp(1)
    optimizer = torch.optim.Adam(old.parameters(), lr=0.5)
    run.save(1, {"net": old, "opt": optimizer})
    fresh = torch.optim.Adam(new.parameters())
    run.resume({"model": new, "optim": fresh}, rename={"net.": "model.", "opt.": "optim."})
    assert_same_weights(new, old)
    assert fresh.param_groups[0]["lr"] == 0.5


def test_missing_and_unexpected_names_fail_a_strict_load_before_any_change(run):
    run.save(1, {"model": nn.ModuleDict({"body": mlp(0), "old": nn.Linear(1, 1)}), "epoch": 3})
    model = nn.ModuleDict({"body": mlp(1), "new": nn.Linear(1, 1, bias=False)})
    state = {"epoch": 0, "model": model}
    with pytest.raises(MismatchError, match=r"lacks model\.new\.weight;.* for model\.old\.weight"):
        run.load(into=state)
    assert_same_weights(model["body"], mlp(1))
    assert state["epoch"] == 0

    result = run.load(into=state, strict=False)
    assert result.missing == ["model.new.weight"]
    assert result.unexpected == ["model.old.weight", "model.old.bias"]
    assert_same_weights(model["body"], mlp(0))


@pytest.mark.parametrize("strict", [True, False])
def test_a_wrong_shape_fails_before_any_change(run, strict):
    run.save(1, {"first": torch.ones(2), "model": mlp(0)})
    state = {"first": torch.zeros(2), "model": mlp(1, width=5)}
    with pytest.raises(
        MismatchError, match=r'0\.weight" was saved with the shape \[6, 4\], not \[5'
    ):
        run.load(into=state, strict=strict)
    assert state["first"].tolist() == [0, 0]


def test_a_model_given_at_the_wrong_depth_is_told_what_there_is(run):
    run.save(1, {"model": mlp()})
    with pytest.raises(MismatchError, match=r"lacks 0\.weight.*it has model"):
        run.load(into=mlp())
    with pytest.raises(MismatchError, match=r"lacks model\.net\.0.*it has model\.0\.weight"):
        run.load(into={"model": {"net": mlp()}})


def test_loads_cast_to_the_destination_and_respect_its_strides(run):
    values = torch.randn(3, 5)
    half = values.bfloat16()
    run.save(1, {"a": values, "b": half, "c": half, "d": values, "e": values.numpy()})
    backing = torch.zeros(5, 6)
    into = {
        "a": torch.zeros(3, 5, dtype=torch.bfloat16),
        "b": nn.Parameter(torch.zeros(3, 5)),
        "c": np.zeros((3, 5), np.float64),
        "d": backing[:, ::2].T,
        "e": torch.zeros(3, 5),
    }
    run.load(into=into)
    assert_same([*into.values()], [half, half.float(), half.double().numpy(), values, values])
    assert not backing[:, 1::2].any()
    assert_same(run.load(as_numpy=True)["b"], half.float().numpy())


@pytest.mark.parametrize(
    ("destination", "reason"),
    [
        (np.frombuffer(bytes(8), np.float32), "read-only"),
        (torch.zeros(1).expand(2), "expanded view"),
    ],
)
def test_memory_that_cannot_be_written_is_refused(run, destination, reason):
    run.save(1, {"x": torch.ones(2)})
    with pytest.raises(chunkpoint.InvalidError, match=f'"x": .*{reason}'):
        run.load(into={"x": destination})


def test_an_imported_folder_loads_as_a_flat_dict(run, store, command, tmp_path):
    (tmp_path / "hub").mkdir()
    weights = dict(sorted(mlp(0).bfloat16().state_dict().items()))
    save_file(weights, tmp_path / "hub" / "model.safetensors")
    (tmp_path / "hub" / "config.json").write_text("{}")
    command("import", tmp_path / "hub", store, "imported@0")
    assert_same(run.load("imported@0"), weights)

    model = mlp(1)
    assert run.load("imported@latest", into=model) == ([], [])
    assert_same_weights(model, mlp(0).bfloat16().float())
    run.load("imported@0", into=chunkpoint.Files(tmp_path / "files"), strict=False)
    assert (tmp_path / "files" / "config.json").read_text() == "{}"


def test_the_command_exports_what_python_saved(run, store, command, tmp_path):
    model = mlp()
    run.save(
        1, {"model": model, "optim": torch.optim.Adam(model.parameters()), "rng": chunkpoint.RNG}
    ).wait()
    out = tmp_path / "out.safetensors"
    command("export", store, "run", out, "--only", "model.", "--strip", "model.")
    other = mlp(1)
    other.load_state_dict(load_file(out))
    assert_same_weights(other, model)
    command("verify", store)
