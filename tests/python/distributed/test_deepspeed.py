"""DeepSpeed engines, and the folders that DeepSpeed writes."""

import shutil

import chunkpoint
import pytest
import torch
from trainer_checks import job, kill

WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 9}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CASES = {
    "stage0-fp32": {"stage": 0, "precision": "fp32"},
    "stage0-fp16": {"stage": 0, "precision": "fp16"},
    "stage1": {"stage": 1},
    "stage1-fp32-sums": {"stage": 1, "precision": "bf16, fp32 sums"},
    "stage2-fp16": {"stage": 2, "precision": "fp16", "zero": {"round_robin_gradients": True}},
    "stage2-offload": {"stage": 2, "zero": OFFLOAD, "gradient_accumulation_steps": 2},
    "stage3": {"stage": 3},
    "stage3-offload": {
        "stage": 3,
        "zero": {**OFFLOAD, "offload_param": {"device": "cpu"}},
        "scheduler": WARM_UP,
    },
}
IMPORTED = ["stage1", "stage1-fp32-sums", "stage2-fp16", "stage3"]


def assert_alike(resumed, whole):
    """Another stage or number of ranks may round a gradient otherwise."""
    assert resumed["losses"][0] == whole["losses"][0]
    assert resumed["losses"] == pytest.approx(whole["losses"], rel=2e-3)
    assert (resumed["counts"], resumed["rate"]) == (whole["counts"], whole["rate"])


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    kill("deepspeed_job.until_killed", folder, CASES, ranks=2)
    return folder, {name: torch.load(folder / f"{name}0.pt") for name in CASES}


def test_a_killed_job_goes_on_with_the_losses_of_an_unbroken_one(killed):
    folder, whole = killed
    resumed = job("deepspeed_job.resumed", folder, list(CASES.items()), ranks=2)
    assert dict(zip(CASES, resumed, strict=True)) == whole
    assert whole["stage2-fp16"]["counts"][1] > 0
    assert len(set(whole["stage3"]["losses"])) == 4


@pytest.mark.parametrize(
    ("ranks", "moves"),
    [
        (1, [("stage1", 3), ("stage2-fp16", 3), ("stage3", 2), ("stage3", 0)]),
        (3, [("stage1-fp32-sums", 3), ("stage3", 1)]),
    ],
)
def test_it_resumes_on_another_stage_and_number_of_ranks(killed, ranks, moves):
    folder, whole = killed
    cases = [
        (
            name,
            {"stage": stage, "precision": CASES[name].get("precision", "bf16").partition(",")[0]},
        )
        for name, stage in moves
    ]
    results = job("deepspeed_job.resumed", folder, cases, ranks=ranks)
    for (name, _), resumed in zip(moves, results, strict=True):
        assert_alike(resumed, whole[name])


def test_masters_and_moments_are_whole_tensors_under_their_parameters_names(killed):
    with chunkpoint.open(killed[0] / "store", "stage3") as run:
        saved = run.load()["model"]
    name = "model.layers.0.mlp.down_proj.weight"
    master, state = saved["module"][name], saved["optimizer"]["state"][f"model.module.{name}"]
    assert master.shape == state["exp_avg"].shape == (16, 24)
    assert master.dtype == torch.float32 and not torch.equal(master.bfloat16().float(), master)
    assert saved["module"]["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert saved["counters"] == {"global_steps": 5, "global_samples": 40, "skipped_steps": 0}


def test_the_weights_load_into_from_pretrained_and_into_an_engine_that_only_serves(tmp_path):
    trained, served, pretrained = job("deepspeed_job.exported", tmp_path, ranks=2)
    assert torch.equal(served, trained) and torch.equal(pretrained, trained)


def test_a_fork_must_say_whose_rate_counts(tmp_path):
    assert job("deepspeed_job.forked", tmp_path, ranks=1) == pytest.approx([1e-3 * 0.9**3] * 2)


def test_untested_modes_missing_hooks_and_an_engines_parts_are_refused_by_name(tmp_path):
    job("deepspeed_job.refusals", tmp_path, ranks=1)


@pytest.fixture(scope="module")
def own_folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    cases = {name: CASES[name] for name in IMPORTED}
    whole = job("deepspeed_job.own_folders", folder, cases, ranks=2)
    for name in IMPORTED:
        with pytest.warns(chunkpoint.CheckpointWarning, match="in no step's folder"):
            chunkpoint.import_run(folder / name, folder / "store", name)
    return folder, whole


@pytest.mark.parametrize("name", ["stage1", "stage2-fp16", "stage3"])
def test_a_folder_imports_as_the_tensors_of_zero_to_fp32(own_folders, name):
    folder, whole = own_folders
    with chunkpoint.open(folder / "store", name) as run:
        saved = run.load()
    assert saved["client_state"]["epoch"] == 3
    assert len(whole[name]["weights"]) > 10
    for key, tensor in whole[name]["weights"].items():
        assert saved["model"]["module"][key].dtype == tensor.dtype, key
        assert torch.equal(saved["model"]["module"][key], tensor), key


def test_an_imported_folder_resumes_exactly_and_on_another_stage(own_folders):
    folder, whole = own_folders
    cases = [(name, CASES[name]) for name in IMPORTED]
    results = job("deepspeed_job.resumed", folder, cases, ranks=2)
    for name, resumed in zip(IMPORTED, results, strict=True):
        assert resumed == {key: whole[name][key] for key in resumed}, name
    (resumed,) = job("deepspeed_job.resumed", folder, [("stage3", {"stage": 2})], ranks=1)
    assert_alike(resumed, whole["stage3"])


def test_the_command_imports_a_folder_and_exports_its_weights(own_folders, command, tmp_path):
    folder, whole = own_folders
    command("import", folder / "stage3", tmp_path / "store", "ds@5")
    flags = ["--only", "model.module.", "--strip", "model.module."]
    command("export", tmp_path / "store", "ds@5", tmp_path / "w.safetensors", *flags)
    loaded = chunkpoint.load(tmp_path / "w.safetensors")
    assert loaded.keys() == whole["stage3"]["weights"].keys()


def test_a_folder_from_an_early_python_3_11_is_imported(own_folders, tmp_path, monkeypatch):
    from deepspeed.runtime.zero.config import ZeroStageEnum

    monkeypatch.setattr(ZeroStageEnum, "__reduce_ex__", lambda e, _: (getattr, (type(e), e.name)))
    source = shutil.copytree(own_folders[0] / "stage3/global_step5", tmp_path / "copy")
    for path in source.glob("*_optim_states.pt"):
        torch.save(torch.load(path, weights_only=False), path)
        assert b"getattr" in path.read_bytes()
    chunkpoint.import_checkpoint(source, tmp_path / "store", "run", 5)
    with (
        chunkpoint.open(tmp_path / "store") as new,
        chunkpoint.open(own_folders[0] / "store") as old,
    ):
        weights = [
            run.load(ref)["model"]["module"] for run, ref in [(new, "run@5"), (old, "stage3@5")]
        ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_folder_that_lacks_a_rank_is_refused(own_folders, tmp_path):
    source = shutil.copytree(own_folders[0] / "stage3/global_step5", tmp_path / "copy")
    next(source.glob("*rank_1_*_optim_states.pt")).unlink()
    with pytest.raises(chunkpoint.InvalidError, match="saved by 2 ranks, and has 1"):
        chunkpoint.import_checkpoint(source, tmp_path / "store", "run", 5)


@pytest.mark.parametrize("other", ["mp_rank_01_model_states.pt", "trainer_state.json"])
def test_a_folder_with_more_than_zero_stays_files(own_folders, tmp_path, other):
    source = shutil.copytree(own_folders[0] / "stage1/global_step5", tmp_path / "copy")
    (source / other).write_text("{}")
    chunkpoint.import_checkpoint(source, tmp_path / "store", "run", 5)
    with chunkpoint.open(tmp_path / "store", "run") as run:
        assert run.load() == {each.name: each.read_bytes() for each in source.iterdir()}
