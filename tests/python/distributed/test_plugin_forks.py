"""Forks and adapters through the trainers' plug-ins, against jobs that use no plug-in."""

import importlib

import chunkpoint
import pytest
import torch
from gloo_ranks import run

IMPORTS = ("trainer_job", "lightning_job")
ROWS = [torch.arange(start, start + 8) for start in range(16)]


class Killed(Exception):
    pass


def pretrained(folder):
    hf = importlib.import_module("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 32}
    hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(folder)


def qlora(folder, name=None, dies_at=None, base="base", plug_in=(), **settings):
    """Returns the weights that a Trainer ends with, and its learning rates."""
    hf, peft = map(importlib.import_module, ("transformers", "peft"))
    hf.set_seed(0)
    quantized = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.LlamaForCausalLM.from_pretrained(
        folder / base, device_map={"": "cpu"}, quantization_config=quantized
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    settings = {"learning_rate": 0.01, "logging_steps": 1, "save_steps": 2, **settings}
    out = folder / (name or "stock")
    arguments = hf.TrainingArguments(
        out, max_steps=4, use_cpu=True, report_to=[], disable_tqdm=True, **settings
    )

    class Kill(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == dies_at:
                raise Killed

    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Kill])
    if name:
        chunkpoint.transformers.enable(trainer, folder / "store", name, **dict(plug_in))
    trainer.train(resume_from_checkpoint=bool(name))
    rates = [each["learning_rate"] for each in trainer.state.log_history if "learning_rate" in each]
    return [each.tolist() for each in model.parameters() if each.requires_grad], rates


def under_the_trainer(_, folder):
    pretrained(folder / "base")
    pretrained(folder / "other")
    whole, rates = qlora(folder)
    with pytest.raises(Killed):
        qlora(folder, "run", dies_at=3)
    with pytest.raises(chunkpoint.MismatchError, match="frozen"):
        qlora(folder, "run", base="other")
    assert qlora(folder, "run") == (whole, rates)
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    assert qlora(folder, "best", **best)[0] == qlora(folder, **best)[0]

    assert qlora(folder, "based", plug_in={"base": folder / "base"})[0] == whole
    with pytest.raises(chunkpoint.MismatchError, match="trained on the base"):
        qlora(folder, "based", plug_in={"base": folder / "other"})

    fork = {"start_from": "run@2"}
    assert qlora(folder, "same", plug_in=fork)[0] == whole
    with pytest.raises(chunkpoint.MismatchError, match=r"lr=0\.02 \(saved: 0\.01\)"):
        qlora(folder, "fork", plug_in=fork, learning_rate=0.02)
    doubled = qlora(folder, "fork", plug_in={**fork, "settings": "mine"}, learning_rate=0.02)
    assert doubled[1] == pytest.approx([*rates[:2], *(2 * rate for rate in rates[2:])])
    assert qlora(folder, "fork", plug_in=fork, learning_rate=0.02) == doubled


def test_qlora_resumes_and_forks_under_the_trainer(tmp_path):
    run(0, under_the_trainer, tmp_path, imports=IMPORTS[:1])


def under_lightning(_, folder):
    lightning = importlib.import_module("lightning")

    class Net(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.layer, self.lr, self.rates = torch.nn.Linear(8, 1), lr, []

        def training_step(self, batch):
            self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
            return self.layer(batch.float()).mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.lr)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)]

    def fit(name, lr, epochs, **terms):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer, net = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet), Net(lr)
        chunkpoint.lightning.enable(trainer, folder / "store", name, **terms)
        trainer.fit(net, torch.utils.data.DataLoader(ROWS, batch_size=16))
        return net.rates

    assert fit("run", 1.0, 2) == [1, 0.5]
    assert fit("same", 1.0, 3, start_from="run") == [0.25]
    with pytest.raises(chunkpoint.MismatchError, match=r"lr=4\.0 \(saved: 1\.0\)"):
        fit("fork", 4.0, 4, start_from="run")
    assert fit("saved", 4.0, 4, start_from="run", settings="saved") == [0.25, 0.125]
    assert fit("fork", 4.0, 4, start_from="run", settings="mine") == [1, 0.5]
    assert fit("fork", 4.0, 5, start_from="run") == [0.25]


def test_a_fork_under_lightning_chooses_its_settings_and_can_be_run_again(tmp_path):
    run(0, under_lightning, tmp_path, imports=IMPORTS[1:])
