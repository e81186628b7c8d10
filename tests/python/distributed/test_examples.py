"""The programs in tools/examples do what they say, under torchrun."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import chunkpoint
import gloo_ranks
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from states import assert_same
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

EXAMPLES = Path(__file__).resolve().parents[3] / "tools/examples"


@pytest.fixture(scope="module")
def encoder():
    files = ["model.safetensors", "config.json", "tokenizer*.json"]
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))


def torchrun(ranks, example, *arguments):
    gloo_ranks.torchrun(ranks, EXAMPLES / f"{example}.py", *arguments)


def launcher(_, jobs, *arguments):
    return jobs(*arguments)


def launch(modules, jobs, *arguments):
    """Calls `jobs` in a process that has imported `modules`, and is safe to fork."""
    imports = ["torch.distributed.run", *modules]
    return gloo_ranks.run(0, launcher, jobs, *arguments, imports=imports)[0]


def load(store, run, ref="latest", **options):
    with chunkpoint.open(store, run) as opened:
        return opened.load(ref, **options)


def checkpoints(store, run, **options):
    with chunkpoint.open(store, run) as opened:
        return opened.checkpoints(**options)


BERT = ["transformers.models.bert.modeling_bert", "transformers.models.auto.tokenization_auto"]


def finetuning(folder, base):
    def job(ranks, store, steps, *more):
        flags = ["--steps", steps, "--base", base, *more]
        torchrun(ranks, "finetune_frozen_base", folder / store, *flags)

    hf.AutoModel.from_pretrained(base)  # its first use takes a second, which each worker is spared
    job(2, "unbroken", 2)
    job(2, "stopped", 1)
    job(2, "stopped", 2)
    with pytest.raises(ChildFailedError, match="batch was 4 and is 8"):
        job(1, "stopped", 3, "--batch", 8)
    job(1, "stopped", 3)


def test_a_fine_tune_saves_its_delta_and_resumes_on_any_ranks(tmp_path, encoder):
    launch(BERT, finetuning, tmp_path, encoder)
    resumed = load(tmp_path / "stopped", "finetune", 2)
    unbroken = load(tmp_path / "unbroken", "finetune")
    for part in ("encoder", "head", "optim", "sched", "cursor"):
        assert_same(resumed[part], unbroken[part])
    assert {name[: len("encoder.layer.5.")] for name in resumed["encoder"]} == {"encoder.layer.5."}
    assert load(tmp_path / "stopped", "finetune", only="cursor") == {"cursor": [20]}
    assert [each.world_size for each in checkpoints(tmp_path / "stopped", "finetune")] == [2, 2, 1]


def distilling(folder, teacher):
    for store, steps in [("unbroken", 8), ("stopped", 4), ("stopped", 8)]:
        flags = ["--steps", steps, "--every", 2, "--validate-every", 3, "--teacher", teacher]
        torchrun(2, "distill_keep_best", folder / store, *flags)


def test_a_distillation_resumes_exactly_and_keeps_the_last_and_the_best(tmp_path, encoder):
    launch([*BERT, "torchdata.stateful_dataloader"], distilling, tmp_path, encoder)
    parts = ["student.", "critic.", "average.", "optim."]
    resumed, unbroken = (load(tmp_path / s, "distill", only=parts) for s in ("stopped", "unbroken"))
    assert_same(resumed, unbroken)
    every = checkpoints(tmp_path / "stopped", "distill", removed=True)
    assert [each.step for each in every] == [2, 3, 4, 6, 8]
    kept = [(each.step, list(each.metrics)) for each in every if each.state == "live"]
    assert kept == [(3, ["error"]), (6, ["error"]), (8, [])]
    assert every[-1].parent and every[-1].metadata["steps"] == 8


def wait_for(condition):
    while not condition():  # the launcher has a time limit
        time.sleep(0.02)


def preempt(folder, mirror):
    wait_for((folder / "logs/loss.txt").exists)
    workers = multiprocessing.active_children()
    os.kill(workers[0].pid, signal.SIGTERM)
    with chunkpoint.open(mirror, "images") as run:
        next(run.watch(poll=0.02))
    for worker in workers:
        worker.kill()


def preempted(folder, mirror):
    scheduler = threading.Thread(target=preempt, args=(folder / "lost", mirror))
    scheduler.start()
    with pytest.raises(ChildFailedError):
        torchrun(2, "survive_preemption", folder / "lost", mirror, "--width", 16, "--steps", 10**9)
    scheduler.join()
    shutil.rmtree(folder / "lost")
    steps = ["--steps", checkpoints(mirror, "images")[-1].step + 2]
    torchrun(2, "survive_preemption", folder / "new", mirror, *steps)
    torchrun(2, "survive_preemption", folder / "unbroken", folder / "other", "--width", 16, *steps)


def test_a_preempted_job_continues_from_its_mirror_on_an_empty_disk(tmp_path, s3_store):
    launch(["transformers.models.imagegpt.modeling_imagegpt"], preempted, tmp_path, s3_store)
    requested, final = checkpoints(s3_store, "images")
    assert (final.parent, final.tags) == (requested.id, ["final"])
    parts = ["model.", "optim.", "logs"]
    resumed = load(s3_store, "images", only=parts)
    assert_same(resumed, load(tmp_path / "other", "images", only=parts))
    assert len(resumed["logs"]["loss.txt"].splitlines()) == final.step


def small_pretrained_models(folder, tokenizer):
    layers = {
        f"{side}_{what}": 2
        for side in ("encoder", "decoder")
        for what in ("layers", "attention_heads")
    }
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_source_positions": 8}
    hf.WhisperModel(hf.WhisperConfig(**layers, **sizes)).save_pretrained(folder / "whisper")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    hf.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder / "llama")


def joining_speech(folder, tokenizer):
    """Returns the exports' weights as the libraries load them."""
    import peft
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    small_pretrained_models(folder, tokenizer)
    llm = hf.AutoModelForCausalLM.from_pretrained(folder / "llama")
    models = ["--encoder", folder / "whisper", "--llm", folder / "llama"]
    for store, steps in [("unbroken", 2), ("stopped", 1), ("stopped", 2)]:
        out = folder / f"{store}-out"
        torchrun(2, "speech_llm_export", folder / store, out, "--steps", steps, *models)
    parts = {
        "encoder": WhisperEncoder.from_pretrained(out / "encoder"),
        "llm": peft.PeftModel.from_pretrained(llm, out / "adapter"),
    }
    return dict(torch.nn.ModuleDict(parts).state_dict())


def test_a_speech_model_resumes_and_its_parts_open_in_their_libraries(tmp_path, encoder):
    exported = launch(
        ["peft", "transformers.models.whisper.modeling_whisper"], joining_speech, tmp_path, encoder
    )
    stores = (tmp_path / "stopped", tmp_path / "unbroken")
    resumed, unbroken = (load(store, "speech", only=["model.", "optim."]) for store in stores)
    assert_same(resumed, unbroken)
    trained = {name: t for name, t in resumed["model"].items() if not name.startswith("projector.")}
    torch.testing.assert_close(exported, trained, rtol=0, atol=0)
    assert all(t.any() for name, t in exported.items() if "lora_B" in name)
    first, second = checkpoints(stores[0], "speech")
    assert second.new_bytes < first.new_bytes / 4


def denoising(folder):
    def job(ranks, store, steps):
        flags = ["--steps", steps, "--every", 1, "--init", folder / "start.pt"]
        torchrun(ranks, "zero_flat_shards", folder / store, folder / f"{store}-out", *flags)

    job(2, "unbroken", 2)
    job(2, "stopped", 1)
    job(2, "stopped", 2)
    job(3, "stopped", 3)


def test_flat_shards_resume_on_any_ranks_and_export_whole(tmp_path):
    bias = "embeddings.patch_embeddings.projection.bias"
    torch.save({f"module.{bias}": torch.full((32,), 3.0)}, tmp_path / "start.pt")
    launch(["transformers.models.videomae.modeling_videomae"], denoising, tmp_path)
    store, parts = tmp_path / "stopped", ["model.", "master.", "average.", "optim."]
    before, after = (load(store, "video", step, only=parts) for step in (2, 3))
    assert_same(before, load(tmp_path / "unbroken", "video", only=parts))
    torch.testing.assert_close(before["master"][bias], torch.full((32,), 3.0), rtol=0, atol=0.01)
    for name, average in before["average"].items():
        torch.testing.assert_close(
            after["average"][name], average.lerp(after["master"][name], 0.01)
        )
        assert torch.equal(after["model"][name], after["master"][name].bfloat16())

    shards = list((tmp_path / "stopped-out").glob("model-*.safetensors"))
    exported = {name: t for shard in shards for name, t in load_file(shard).items()}
    assert len(shards) > 1
    torch.testing.assert_close(exported, after["average"], rtol=0, atol=0)
    every = checkpoints(store, "video", removed=True)
    assert [each.state for each in every] == ["removed", "live", "live"]
    assert all(each.attachments == ["results"] for each in every)


def test_a_follower_generates_with_the_bits_of_each_published_step(s3_store):
    def start(role):
        command = [sys.executable, EXAMPLES / "publish_and_follow.py", role, s3_store, "--steps=3"]
        settings = os.environ | {"PYTHONPATH": str(Path(chunkpoint.__file__).parents[1])}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings)

    with start("follow") as follower, start("train") as trainer:
        published = re.findall(r"in ([\d.]+)%", trainer.communicate()[0])
        if trainer.returncode != 0:
            follower.kill()
        followed = follower.communicate()[0].splitlines()
    assert trainer.returncode == follower.returncode == 0
    assert [float(share) < 1 for share in published] == [False, True, True]
    assert followed[-1].startswith("followed to step 3, bit for bit")
    assert re.search(r"'A function definition.{3}", followed[-1])
