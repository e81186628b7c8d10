"""What the Trainer, PEFT and Lightning leave behind goes in, and comes out fit for them again."""

import json
import shutil

import chunkpoint
import lightning
import peft
import pytest
import torch
import transformers

TOKENS = torch.arange(24).reshape(4, 6)


def language_model(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def agree(one, other):
    return torch.equal(one.eval()(TOKENS).logits, other.eval()(TOKENS).logits)


def trainer(output):
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    steps = {"max_steps": 3, "save_steps": 1, "logging_steps": 1, "eval_steps": 2}
    arguments = transformers.TrainingArguments(
        output, eval_strategy="steps", use_cpu=True, report_to=[], disable_tqdm=True, **steps
    )
    return transformers.Trainer(
        language_model(0), arguments, train_dataset=examples, eval_dataset=examples
    )


def test_a_trainers_output_becomes_a_run_that_it_can_resume_from(tmp_path, store, command):
    first = trainer(tmp_path / "out")
    first.train()
    (tmp_path / "out/checkpoint-3/trainer_state.json").unlink()
    with pytest.warns(chunkpoint.CheckpointWarning, match="skipped checkpoint-3: .*trainer_state"):
        folders = chunkpoint.import_run(tmp_path / "out", store, "sft")
    assert [each.action for each in folders] == ["imported", "imported", "skipped"]

    logged = {}
    for entry in first.state.log_history:
        logged.setdefault(entry["step"], {}).update({k: v for k, v in entry.items() if k != "step"})
    with chunkpoint.open(store, "sft") as run:
        assert {each.step: each.metrics for each in run.checkpoints()} == {
            n: logged[n] for n in (1, 2)
        }
    assert {"loss", "eval_loss"} <= logged[2].keys()

    shutil.rmtree(tmp_path / "out")
    command("export", store, "sft@2", tmp_path / "back")
    second = trainer(tmp_path / "out")
    second.train(resume_from_checkpoint=str(tmp_path / "back"))
    assert agree(first.model, second.model)


def test_a_model_folder_with_pickled_weights(tmp_path, store, command):
    model, folder = language_model(0), tmp_path / "in"
    model.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")  # as transformers 4 did
    torch.save(transformers.TrainingArguments(tmp_path, use_cpu=True), folder / "training_args.bin")
    config = json.dumps(json.loads((folder / "config.json").read_text()), indent=1)
    (folder / "config.json").write_bytes(config.replace("\n", "\r\n").encode())

    other = language_model(1)
    assert chunkpoint.load(folder, into=other) == ([], [])
    assert agree(model, other)
    chunkpoint.import_checkpoint(folder, store, "m", 0)
    command("export", store, "m", tmp_path / "out")
    assert agree(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    for name in ("training_args.bin", "config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter(tmp_path, store, command, safe):
    config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(language_model(0), config)
    tuned.save_pretrained(tmp_path / "in", safe_serialization=safe)
    assert (tmp_path / "in/adapter_model.bin").exists() != safe

    other = peft.get_peft_model(language_model(0), peft.LoraConfig(r=2, fan_in_fan_out=True))
    assert not agree(tuned, other)
    peft.set_peft_model_state_dict(other, chunkpoint.load(tmp_path / "in"))
    assert agree(tuned, other)
    chunkpoint.import_checkpoint(tmp_path / "in", store, "lora", 0)
    command("export", store, "lora", tmp_path / "out")
    assert agree(tuned, peft.PeftModel.from_pretrained(language_model(0), tmp_path / "out"))


class Regression(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.net(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*LeafSpec")
def test_a_lightning_checkpoint(tmp_path, store, command):
    model, other = Regression(3), Regression(3)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    fitting = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    fitting.fit(model, torch.utils.data.DataLoader(torch.randn(2, 3)))
    [path] = tmp_path.rglob("*.ckpt")

    assert chunkpoint.load(path, into={"state_dict": other}) == ([], [])
    assert torch.equal(other.net.weight, model.net.weight)
    chunkpoint.import_checkpoint(path, store, "fit", 2)
    command("export", store, "fit", tmp_path / "back.pt")
    assert torch.equal(
        Regression.load_from_checkpoint(tmp_path / "back.pt").net.weight, model.net.weight
    )
