"""States that match a checkpoint by name and shape, and still do not fit it."""

import chunkpoint
import pytest
import torch
from states import assert_same, assert_same_weights, mlp, train
from torch import nn, optim


def two_layers(tied, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "state_of",
    [lambda model: model, nn.Module.state_dict, lambda model: {"0": model[0], "1": model[1]}],
)
def test_names_that_share_a_tensor_must_have_been_saved_alike(run, state_of):
    apart, tied = two_layers(False), two_layers(True, seed=1)
    run.save(1, state_of(apart))
    with pytest.raises(chunkpoint.MismatchError, match=r'"0\.weight" and "1\.weight" share one'):
        run.load(into=state_of(tied), strict=False)
    assert_same_weights(tied, two_layers(True, seed=1))

    apart[1].weight.data.copy_(apart[0].weight)
    run.save(2, state_of(apart))
    assert run.load(into=state_of(tied)) == ([], [])
    assert_same_weights(tied, apart)


def test_weights_that_were_saved_tied_are_not_read_to_compare_them(run, monkeypatch):
    run.save(1, {"model": two_layers(True)})
    monkeypatch.delattr("chunkpoint._load._ties._read")
    run.resume({"model": two_layers(True)})


@pytest.mark.parametrize(
    ("saved", "given"),
    [(optim.SGD, optim.AdamW), (optim.AdamW, optim.SGD), (optim.Adam, optim.Adamax)],
)
def test_another_kind_of_optimizer_is_refused_before_any_weight_changes(run, saved, given):
    model, other = mlp(0), mlp(1)
    train(model, optimizer := saved(model.parameters()))
    run.save(1, {"model": model, "optim": optimizer})
    with pytest.raises(
        chunkpoint.MismatchError, match=f"{saved.__name__}, and is {given.__name__}"
    ):
        run.resume({"model": other, "optim": given(other.parameters())})
    assert_same_weights(other, mlp(1))


def test_a_subclass_or_an_allowed_optimizer_takes_the_state(run):
    model = mlp(0)
    train(model, saved := optim.Adam(model.parameters()))
    run.save(1, {"model": model, "optim": saved})
    for kind, allow in [(type("Own", (optim.Adam,), {}), None), (optim.RAdam, "optimizer")]:
        given = kind(model.parameters())
        run.resume({"model": model, "optim": given}, allow=allow)
        assert_same(given.state_dict()["state"], saved.state_dict()["state"])
