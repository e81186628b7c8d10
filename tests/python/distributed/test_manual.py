"""The README and docs/: their links lead somewhere, and their snippets run as they are printed.

A page's snippets run in order, in one folder and one namespace. The function named after the page
makes the files and names that its text takes for granted, yields them, and then checks the outcome.
A snippet with a title is not run, but written to the file of that name.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import chunkpoint
import lightning
import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from gloo_ranks import run
from safetensors.torch import load_file, save_file
from support.hub_server import Hub
from torch import nn
from tracked import mlflow_curves, tensorboard_curves, wandb_curves
from transformers import BertConfig, BertModel, BertTokenizer

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build"
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The snippets of this one build and test the project, so only its links are followed.
LINKED = PAGES | {"CONTRIBUTING": ROOT / "CONTRIBUTING.md"}
FENCED = re.compile(r"^( *)```(.*?)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# Shell snippets that build, install or test the project, and that other tests or CI itself run.
FOR_THE_CHECKOUT = re.compile(r"(\w+=\S+ )?(tools/|tests/|build/|sudo )")


def snippets(page, *languages):
    found = FENCED.findall(PAGES[page].read_text())
    found = [(language, textwrap.dedent(code)) for _, language, code in found]
    return [each for each in found if each[0] in languages and not FOR_THE_CHECKOUT.match(each[1])]


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKED)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(LINKED[page])):
        target = LINKED[page].parent / name if name else LINKED[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page_and_the_code_names_no_other():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+)\.md\)", prose(PAGES["README"]), re.MULTILINE)
    assert {*listed, "README"} == PAGES.keys()
    assert "](CONTRIBUTING.md) |" in prose(PAGES["README"])
    search = ["grep", "-rhoIP", r"docs/\K[\w-]+(?=\.md)"]
    folders = ["backends", "base", "catalog", "engine", "tests", "tools"]
    named = subprocess.check_output(search + folders, cwd=ROOT, text=True).split()
    assert set(named) <= PAGES.keys()


def source_texts():
    """The product's string literals, with those that the compiler joins joined."""
    for folder in ("backends", "base", "catalog", "engine", "tools/cli"):
        for path in (ROOT / folder).rglob("*.c"):
            yield re.sub(r'"\s+"', "", path.read_text())
    for path in (ROOT / "tools/python").rglob("*.py"):
        yield ast.unparse(ast.parse(path.read_text()))


def test_every_message_that_troubleshooting_quotes_is_one_of_the_products():
    source = "\n".join(source_texts())
    cells = re.findall(r"^\| (`.*?) \|", prose(PAGES["troubleshooting"]), re.MULTILINE)
    quoted = [text for cell in cells for text in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 40
    assert [part for text in quoted for part in text.split("…") if part not in source] == []


def steps_of(store, name):
    with chunkpoint.open(store, name, group=False, read_only=True) as opened:
        return [each.step for each in opened.checkpoints()]


def training():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    return {"chunkpoint": chunkpoint, "torch": torch, "model": model, "optimizer": optimizer}


def weights_at(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({"h.0.weight": torch.ones(4), "h.1.weight": torch.zeros(4)}, path)
    return Path(path).parent


def fill(store, *steps):
    with chunkpoint.open(store, "sft", keep_best=("val_loss", "min", 9)) as opened:
        for step in steps:
            opened.save(step, {"w": np.full(4, step)}, {"val_loss": 1 / step}, metadata={"lr": 0.1})


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return BertModel(BertConfig(vocab_size=8, num_hidden_layers=1, **sizes))


def readme():
    yield training() | {"steps": 2000, "train_one_step": lambda: 0.5}
    assert steps_of("ckpts", "sft") == [1000, 1500, 2000]
    assert Path("model/model.safetensors").exists() and Path("report.html").exists()


def tutorial():
    yield (names := {})
    with chunkpoint.Store("ckpts") as opened, chunkpoint.Store("backup") as backup:
        assert opened.runs() == backup.runs() == ["sweep/fast", "sweep/medium", "sweep/slow"]
        assert opened.checkpoint("sweep/*@best").tags == ["winner"]
    assert torch.equal(load_file("winner.safetensors")["0.weight"], names["model"][0].weight)
    assert "Entries that differ: 0 of" in Path("printed").read_text()


def python():
    yield {}
    assert steps_of("ckpts", "sft")[-2:] == [40, 45]
    with chunkpoint.open("ckpts", "fit") as opened:
        scored = [(each.step, list(each.metrics)) for each in opened.checkpoints()]
    assert scored == [(5, ["val"]), (6, ["val"])]


def trackers():
    os.environ["MLFLOW_TRACKING_URI"] = uri = Path("mlruns").absolute().as_uri()
    for name in ("DIR", "CONFIG_DIR", "DATA_DIR"):
        os.environ[f"WANDB_{name}"] = os.getcwd()
    yield (names := {"state": {"w": np.ones(4)}})
    names["wandb"].teardown()
    with chunkpoint.open("ckpts", "sft") as opened:
        saved = opened.checkpoints(removed=True)
    curves = tensorboard_curves("logs")
    for other in (wandb_curves("."), mlflow_curves(uri, names["tracked"].info.run_id)):
        assert other["checkpoint/best_value"] == curves["checkpoint/best_value"]

    def curve(name):
        steps, values = zip(*curves[f"checkpoint/{name}"], strict=True)
        assert steps == (1, 2, 3)
        return list(values)

    assert curve("best_value") == [3, 1, 1]
    assert curve("best_step") == curve("best_count") == [1, 2, 2]
    assert curve("removed_count") == [0, 0, 1]
    assert curve("logical_bytes") == [each.logical_bytes for each in saved]
    assert curve("new_bytes") == [each.new_bytes for each in saved]
    assert min(curve("stall_seconds")) > 0
    assert np.less_equal(curve("stall_seconds"), curve("seconds")).all()


def distributed():
    yield training() | {"steps": 500, "train_one_step": lambda: 0.5}
    assert steps_of("ckpts", "sft") == steps_of("local/ckpts", "sft") == [500]
    assert steps_of("ckpts", "dcp") == [500]


def clusters():
    yield (names := {"chunkpoint": chunkpoint, "state": {"w": np.ones(4)}, "step": 7})
    assert names["saved"].step == 7
    assert steps_of(os.environ["TEAM"] + "/ckpts", "sft") == [7]


def deltas():
    model, served = (nn.Linear(512, 512).bfloat16() for _ in range(2))
    names = {"chunkpoint": chunkpoint, "model": model, "served": served, "steps": 4}
    yield (names := names | {"train_one_step": lambda: model.weight.data[0].mul_(2)})
    assert steps_of("ckpts", "policy") == [1, 3, 4]
    assert names["update"].step == 4
    assert torch.equal(served.weight, model.weight)


class Shrinking(lightning.LightningModule):
    """A model for either trainer, whose loss falls with every step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, labels):
        return {"loss": (self.weight * labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainers():
    data = [{"labels": torch.ones(())}] * 272  # 102 steps, by Trainer's defaults
    loader = torch.utils.data.DataLoader(data[:2])
    names = {"model": Shrinking(), "train": data, "held_out": data[:2]}
    names |= {"module": Shrinking(), "train_loader": loader, "val_loader": loader}
    with chunkpoint.open("ckpts", "sweep/a", keep_best=("loss", "min", 1)) as opened:
        opened.save(1, bert(), {"loss": 1})
    yield names
    assert steps_of("ckpts", "sft") == [100, 102]
    assert steps_of("ckpts", "lit") == [6, 8]
    assert names["winner"].dtype == torch.bfloat16
    assert names["best"].weight.item() == pytest.approx(0.8**8)


def frameworks():
    from megatron_job import on_cpus
    from trainer_parts import deepspeed_on_cpus

    os.environ["JAX_PLATFORMS"] = "cpu"
    torch.distributed.destroy_process_group = lambda _: None  # the snippets are one process's
    deepspeed, _ = deepspeed_on_cpus(), on_cpus()
    import jax
    from accelerate import Accelerator
    from megatron.core.dist_checkpointing import ShardedTensor
    from torchtitan.components.checkpointer import CheckpointManager

    inner, config = training(), {"train_micro_batch_size_per_gpu": 1}
    given = {"model": inner["model"], "optimizer": inner["optimizer"], "config": config}
    yield (
        names := training()
        | {
            "engine": deepspeed.initialize(**given)[0],
            "next_batch": lambda: torch.ones(4),
            "steps": 200,
            "accelerator": Accelerator(cpu=True),
            "loader": torch.utils.data.DataLoader(torch.ones(100, 4)),
            "config": types.SimpleNamespace(checkpointer=CheckpointManager.Config()),
            "sharded_state_dict": lambda: {
                "w": ShardedTensor.from_rank_offsets("w", torch.ones(2))
            },
            "train_state": jax.numpy.zeros(2),
            "train_step": lambda state: state + 1,
        }
    )
    assert steps_of("ckpts", "zero") == steps_of("ckpts", "gpt") == [100, 200]
    assert steps_of("ckpts", "loop") == [1, 2] and steps_of("ckpts", "jax") == [100, 200]
    assert names["config"].checkpointer.run == "titan"


def adapters():
    yield (names := {})
    assert names["column"].tolist() == [[1], [0], [0]]
    assert names["table"].rows.shape == (5, 2)
    assert steps_of("ckpts", "data") == list(range(1, 11))


def store():
    yield (names := {})
    assert names["best"].run == "sweep/lr2" and Path("winner.safetensors").exists()
    assert steps_of("ckpts", "sweep/lr1") == []


def command_line():
    weights_at("gpt2/model.safetensors")
    yield {}
    assert os.listdir("model") == ["model.safetensors"]


def retention():
    fill("ckpts", 500, 1000)
    weights_at("results/scores.safetensors")
    yield {}
    with chunkpoint.Store("ckpts") as opened:
        assert opened.checkpoint("sft@paper").attachments == ["results"]


def sweeps():
    for rate in (1, 2, 3):
        with chunkpoint.open("ckpts", f"sweep/lr{rate}", keep_best=("loss", "min", 2)) as opened:
            for step in (100, 200):
                opened.save(step, {"w": np.full(4, step / rate)}, {"loss": rate / step})
    yield {}
    with chunkpoint.Store("ckpts") as opened:
        assert opened.runs() == ["sweep/lr1", "sweep/lr2"]


def repair():
    fill("ckpts", 1)
    with chunkpoint.Store("ckpts") as opened:
        opened.sync(os.environ["TEAM"] + "/ckpts")
    yield {}
    assert steps_of("ckpts", "sft") == [1]


def mirrors():
    fill("ckpts", 500, 1000)
    yield {"chunkpoint": chunkpoint, "state": {"w": np.ones(4)}, "step": 7}
    assert steps_of("scratch", "sft") == [1000]
    assert steps_of(os.environ["TEAM"] + "/ckpts", "rl") == [7]


def catalog():
    fill("ckpts", 1, 2)
    yield (names := {})
    assert names["curves"]["sft"].to_dict() == {1: 1, 2: 0.5}


def backends():
    weights_at("model.safetensors")
    yield {}
    assert steps_of(os.environ["TEAM"] + "/ckpts", "sft") == [100]
    assert steps_of("ckpts", "sft") == [3]
    assert os.stat("data/ckpts").st_mode & 0o7777 == 0o2770


def gpu():
    """On CPU tensors. test_cuda_doubles.py has the same calls on the doubles."""
    yield training() | {"step": 1, "batch": torch.ones(4)}
    assert steps_of("ckpts", "default") == [1]


def migrating():
    saved = nn.Linear(4, 4).state_dict()
    torch.save({"state_dict": saved}, "last.ckpt")
    dcp.save({"model": saved}, checkpoint_id="dcp/step-500", no_dist=True)
    adapted = peft.get_peft_model(bert(), peft.LoraConfig())
    adapted.save_pretrained("adapter")
    weights_at("output/checkpoint-5/model.safetensors")
    weights_at("deepspeed/shard.safetensors")
    yield (names := training() | {"peft_model": adapted})
    assert torch.equal(names["model"].weight, saved["weight"])
    assert list(names["layer"]) == ["h.0.weight"]
    assert [(each.step, each.action) for each in names["folders"]] == [(5, "present")]
    assert steps_of("ckpts", "old") == steps_of("ckpts", "copy") == [500]


def exporting():
    """from_pretrained prefers a folder of that name to the Hub."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    bert().save_pretrained(name)
    BertTokenizer().save_pretrained(name)
    yield {}
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= set(os.listdir("model"))
    assert "optim" in torch.load("state.pt") and Path("dcp/.metadata").exists()
    assert "pooler.dense.weight" in chunkpoint.load(os.environ["TEAM"] + "/models/sft")


def follow(rank, page, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    context = globals()[page.lower().replace("-", "_")]()
    names = next(context)
    for name, text in re.findall(r'title="(.*?)"\n(.*?)^```', PAGES[page].read_text(), re.M | re.S):
        Path(name).write_text(text)
    for language, printed in snippets(page, "python", "sh"):
        code = printed.replace("s3://team", environment["TEAM"])
        code = code.replace("-g team", f"-g {os.getgid()}").replace(" /data/", " data/")
        if language == "python":
            exec(compile(code, PAGES[page].name, "exec"), names)
        else:
            done = subprocess.run(["bash", "-exc", code], capture_output=True, check=False)
            assert done.returncode == 0, done.stderr.decode()
            with Path("printed").open("ab") as output:
                output.write(done.stdout)
    next(context, None)


@pytest.fixture(scope="module")
def hub_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    fill(folder / "runs/ckpts", 3)
    with Hub() as hub, hub.cdn:
        hub.publish("openai-community/gpt2", weights_at(folder / "gpt2/model.safetensors"))
        hub.publish("datasets/team/runs", folder / "runs")
        hub.publish("datasets/team/runs", folder / "runs", "v2")
        yield hub.url


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python", "sh")])
def test_the_python_and_shell_snippets_run(page, hub_url, tmp_path, request):
    needs_s3 = any("s3://" in code for _, code in snippets(page, "python", "sh"))
    environment = {
        "TEAM": request.getfixturevalue("s3_store") if needs_s3 else "",
        "PATH": os.pathsep.join([str(BUILD), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT / "tools/python"),
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(tmp_path / "cache/huggingface"),
        "HF_HUB_CACHE": str(tmp_path / "cache/huggingface/hub"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    run({"distributed": 2, "frameworks": 1}.get(page, 0), follow, page, tmp_path, environment)


def compile_c(page, folder, *flags, after=""):
    (folder / "app.c").write_text("".join(code for _, code in snippets(page, "c")) + after)
    includes = [f"-I{path}" for path in ROOT.glob("*/include")]
    link = [f"-L{BUILD}", "-lchunkpoint", f"-Wl,-rpath,{BUILD}"]
    command = ["gcc", "-Wall", "-Wextra", "-Werror", *includes, *flags, "app.c", *link]
    subprocess.run(command, cwd=folder, check=True)


def test_the_c_program_saves_and_then_resumes(tmp_path):
    compile_c("c-api", tmp_path)
    for _ in range(2):
        subprocess.run(["./a.out"], cwd=tmp_path, check=True)
        assert steps_of(tmp_path / "checkpoints", "demo") == [1, 2, 3]


def test_the_wrapping_backend_prints_what_it_writes(tmp_path):
    main = """
        #include <chunkpoint/chunkpoint.h>
        int main(void)
        {
            ckpt_store *store;
            return audit_register() || ckpt_store_open(&store, "audit://store", NULL) ||
                   ckpt_store_set_policy(store, "run", NULL, 0);
        }
    """
    compile_c("backends", tmp_path, after=main)
    output = subprocess.check_output(["./a.out"], cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output == "put chunkpoint.store\nput log/00000000/00/01\n"
    assert (tmp_path / "store/chunkpoint.store").exists()


@pytest.mark.skipif(not (BUILD / "libchunkpoint-gpu.so").exists(), reason="no CUDA toolkit")
def test_the_gpu_functions_compile_and_link(tmp_path):
    commands = (BUILD / "compile_commands.json").read_text()
    line = re.search(r".* -c .*/engine/gpu/module/.*", commands)[0]
    includes = [f"-isystem{path}" for path in re.findall(r"-isystem (\S+)", line)]
    compile_c("gpu", tmp_path, *includes, after="int main(void) { return 0; }")
