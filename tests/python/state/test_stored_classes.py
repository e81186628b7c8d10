"""Objects of the user's own classes, which a store holds as data and a name."""

import dataclasses
import enum
import json
import sys

import chunkpoint
import pytest
import torch
from chunkpoint._state import _values
from omegaconf import OmegaConf, ValidationError
from zoo_configs import CONFIGS, Mode, Schema

MODULE = """
import dataclasses, pathlib
pathlib.Path("imported").touch()

@dataclasses.dataclass
class Settings:
    rate: float
"""
made = []


@dataclasses.dataclass
class Watched:
    count: int = dataclasses.field(default_factory=lambda: made.append("default") or 0)

    def __post_init__(self):
        made.append("init")

    def __setstate__(self, state):
        made.append("setstate")


class Tool:
    def __new__(cls, *_):
        made.append("tool")


def decoded(data):
    return _values.from_blob(json.dumps(data).encode(), "x")


def test_a_class_that_is_not_loaded_is_named_and_not_imported(python, store, tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text(MODULE)
    script = """
        import chunkpoint, own_settings, sys
        with chunkpoint.open(sys.argv[1]) as run:
            run.save(1, {"settings": own_settings.Settings(0.5), "step": 1})
    """
    python(script, store)
    (tmp_path / "imported").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with chunkpoint.open(store) as run:
        for load in (run.load, lambda: run.resume({"settings": None})):
            with pytest.raises(
                chunkpoint.InvalidError, match="Settings of the module own_settings"
            ):
                load()
        assert run.load(only="step") == {"step": 1}
    assert "own_settings" not in sys.modules and not (tmp_path / "imported").exists()


def test_a_record_is_made_without_running_its_code(run):
    run.save(1, {"record": Watched(3), "config": OmegaConf.structured(Watched(4))})
    made.clear()
    loaded = run.load()
    assert (loaded["record"].count, loaded["config"].count, made) == (3, 4, [])


@pytest.mark.parametrize("name", [f"{__name__}:Tool", f"{__name__}:decoded", "builtins:print"])
def test_only_enums_and_containers_are_made(name):
    made.clear()
    config = _values.encode(OmegaConf.structured(Schema))
    for data in (
        {"enum": [name, None, "text"]},
        {"container": {"type": "record", "class": name, "items": []}},
        {"container": {"type": "tuple", "class": name, "items": ["text"]}},
        json.loads(json.dumps(config).replace("zoo_configs:Mode", name)),
    ):
        with pytest.raises(chunkpoint.InvalidError, match="no such class"):
            decoded(data)
    assert not made


def test_only_packed_weights_are_made_of_pytorchs_own_classes():
    items = [["state", []], ["name", "__torch__.torch.classes.c10d.ProcessGroup"]]
    with pytest.raises(chunkpoint.InvalidError, match="not one of PyTorch's packed weights"):
        decoded({"container": {"type": "record", "class": "torch:ScriptObject", "items": items}})


def test_a_member_that_an_enum_has_lost_is_no_damage(run):
    def parts(*names):
        return enum.Flag("Parts", names)

    old = parts("HEAD", "BODY", "TAIL")
    run.save(1, {"one": old.TAIL, "mix": old.HEAD | old.TAIL}).wait()
    new = parts("HEAD", "BODY")
    for name in ("one", "mix"):
        with pytest.raises(chunkpoint.InvalidError, match="that enum has no more"):
            run.resume({name: new.HEAD})


def test_a_dataclass_and_what_it_holds_are_filled_in_place(run):
    saved, own = CONFIGS["nested dataclasses"](3), CONFIGS["nested dataclasses"](0)
    slotted, scale, history, frozen = own.slotted, own.slotted.scale, own.history, own.frozen
    run.save(1, {"config": saved})
    run.resume(state := {"config": own})
    assert state["config"] is own and own.slotted is slotted and slotted.count == 3
    assert slotted.scale is scale and torch.equal(scale, saved.slotted.scale)
    assert own.history is history and history == [0, 1, 2]
    assert own.frozen == saved.frozen and frozen.rate == 0  # which may be someone's key


def test_an_omegaconf_is_filled_in_place_with_the_parts_that_others_hold(run):
    own = CONFIGS["OmegaConf"](0)
    net = own.net
    run.save(1, {"config": CONFIGS["OmegaConf"](3)})
    run.resume(state := {"config": own})
    assert state["config"] is own and own.net is net and net.sizes[1] == 3
    own.width = 5
    assert net.width == 5 and OmegaConf.is_struct(own) and OmegaConf.is_readonly(net)


def test_a_structured_config_still_checks_and_converts(run):
    run.save(1, {"config": OmegaConf.structured(Schema(sizes=[1]))})
    config = run.load()["config"]
    config.merge_with_dotlist(["mode=TUNE", "width='7'"])
    assert (config.mode, config.width, config.depth) == (Mode.TUNE, 7, 7)
    with pytest.raises(ValidationError):
        config.sizes.append("wide")


def test_metadata_may_be_a_config_with_missing_values(run):
    run.save(1, {}, metadata=CONFIGS["OmegaConf"](3))
    assert run.checkpoint().metadata["seed"] == "???"
    assert run.checkpoint().metadata["net"]["width"] == 3


@pytest.mark.parametrize("frozen", [False, True])
def test_a_record_keeps_a_field_that_its_class_has_gained(run, frozen):
    def version(*fields):
        return dataclasses.make_dataclass("Config", fields, frozen=frozen)

    run.save(1, {"config": version("lr")(0.5)})
    state = {"config": version("lr", "clip")(0.1, 1.5)}
    run.resume(state)
    assert dataclasses.astuple(state["config"]) == (0.5, 1.5)
