"""Training jobs on Hugging Face's Trainer."""

import math
import shutil
import warnings

import chunkpoint
import pytest
import torch
import transformers
from chunkpoint.transformers import enable
from tokenizers import Tokenizer, models
from trainer_parts import (
    TEXTS,
    Overlap,
    Stream,
    as_launched,
    deepspeed_on_cpus,
    die,
    digest,
    llama,
    masked,
    shard_on_cpus,
    store_in,
    zero_config,
)
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments


def collate(texts):
    batch = masked(texts)
    return {"input_ids": batch, "labels": batch}


def measured_collate(items):
    return collate(item["input_ids"] for item in items)


class Scored(transformers.Seq2SeqTrainer):
    """Has a metric of its own, and another that it adds after they have been logged."""

    scores = None

    def evaluation_loop(self, *arguments, **keywords):
        output = super().evaluation_loop(*arguments, **keywords)
        if self.scores:
            output.metrics["eval_score"] = self.scores[self.state.global_step]
        return output

    def evaluate(self, *arguments, **keywords):
        metrics = super().evaluate(*arguments, **keywords)
        return {**metrics, "eval_perplexity": math.exp(metrics["eval_loss"]), "eval_note": "text"}


class Watcher(TrainerCallback):
    def __init__(self, dies_at):
        self.dies_at, self.checkpoints, self.overlap = dies_at, None, None
        self.weights = {}

    def on_step_begin(self, args, state, control, **_):
        if self.overlap and state.global_step >= args.save_steps:
            self.overlap.went_on.set()

    def on_step_end(self, args, state, control, model, **_):
        self.weights[state.global_step] = digest(model)

    def on_save(self, args, state, control, **_):
        if state.global_step == self.dies_at:
            die(self.checkpoints.run)


def make(
    folder, seed=0, data="table", lora=False, scores=None, patience=None, warns="error", **settings
):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter(warns, chunkpoint.CheckpointWarning)
    as_launched()
    if settings.get("fsdp") or settings.get("deepspeed"):
        shard_on_cpus()
    if settings.get("deepspeed"):
        deepspeed_on_cpus()
        auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
        settings["deepspeed"] = {**auto, **zero_config(settings["deepspeed"])}
    model = llama(0 if lora else seed)
    if lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM"))
    defaults = {
        "max_steps": 14,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "warmup_steps": 3,
        "logging_steps": 1,
        "save_steps": 4,
    }
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "remove_unused_columns": False}
    args = transformers.Seq2SeqTrainingArguments(
        folder / "out", **{**defaults, **settings}, **quiet
    )
    items = [{"input_ids": text} for text in TEXTS]
    trainer = Scored(
        model,
        args,
        train_dataset=Stream() if data == "stream" else items,
        eval_dataset=list(TEXTS[:4]) if data == "stream" else items[:4],
        data_collator=collate if data == "stream" else measured_collate,
        callbacks=[EarlyStoppingCallback(patience)] if patience else [],
    )
    trainer.scores = scores
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(folder, run, resume=True, dies_at=None, options=(), **settings):
    """Without `run`, Trainer saves in its own way."""
    trainer, watcher = make(folder, **settings), Watcher(dies_at)
    trainer.add_callback(watcher)
    if run:
        watcher.checkpoints = enable(trainer, store_in(folder, options), run, **dict(options))
    trainer.train(resume_from_checkpoint=resume if run else None)
    history = trainer.state.log_history
    return {
        "losses": {each["step"]: each["loss"] for each in history if "loss" in each},
        "evaluations": [
            (each["step"], each["eval_loss"]) for each in history if "eval_loss" in each
        ],
        "weights": watcher.weights,
        "final": digest(trainer.model),
        "best": trainer.state.best_model_checkpoint,
    }


def moves_over(folder, **settings):
    old = train(folder, None, max_steps=6, **settings)
    settings.update(max_steps=8, load_best_model_at_end=True, seed=1)
    assert list(train(folder, "found", **settings)["weights"]) == [7, 8]
    assert train(folder, "found", **settings)["weights"] == {}  # the run now comes first
    direct = train(folder, "direct", folder / "out/checkpoint-4", **settings)
    assert len(chunkpoint.import_run(folder / "out", folder / "store", "run")) == 3
    shutil.rmtree(folder / "out")
    with pytest.raises(chunkpoint.NotFoundError, match="checkpoint-4 is not one of Trainer's"):
        train(folder, "run", f"{folder}/out/checkpoint-4", **settings)
    moved = train(folder, "run", 4, **settings)
    assert list(moved["weights"]) == [5, 6, 7, 8] and moved["weights"] == direct["weights"]
    assert (moved["best"], moved["final"]) == ("run@4", old["weights"][4])
    assert list((folder / "out").iterdir()) == []


def apart(folder, options, **settings):
    train(folder, "run", max_steps=2, options=options, **settings)
    return train(folder, "run", max_steps=4, options=options, seed=1, **settings)


def exports(folder):
    from peft import PeftModel

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    for lora in (False, True):
        trainer, out = make(folder, lora=lora, max_steps=2, warmup_steps=0), folder / f"{lora}"
        trainer.processing_class = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        enable(trainer, folder / "store", f"{lora}")
        trainer.train()
        with chunkpoint.open(folder / "store", f"{lora}") as run:
            run.export("latest", out)
        if lora:
            loaded = PeftModel.from_pretrained(llama(0), out)
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert digest(loaded) == digest(trainer.model)
        assert transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("a") == 1


def overlaps(folder):
    trainer, watcher = make(folder, max_steps=6), Watcher(None)
    watcher.overlap = Overlap()
    trainer.add_callback(watcher)
    enable(trainer, on_commit=watcher.overlap)
    trainer.train()
    return watcher.overlap.seen


def fails_at_the_end(folder):
    trainer = make(folder, max_steps=2)
    enable(trainer, min_free="1000TB")
    with pytest.raises(chunkpoint.NoSpaceError):
        trainer.train()
    return trainer.state.global_step


def extra_state(folder):
    for start, resume in ((5, False), (0, True)):
        trainer, extra = (
            make(folder, max_steps=1),
            {"seen": start, "average": torch.full([2], start)},
        )
        enable(trainer, state=extra)
        trainer.train(resume)
    return extra["seen"], extra["average"].tolist()


def refusals(folder):
    def refused(message, trainer, **options):
        with pytest.raises(chunkpoint.InvalidError, match=message):
            enable(trainer, **options)

    trainer = make(folder, max_steps=1)
    refused("takes a transformers.Trainer", trainer.model)
    refused("no option keep_lats", trainer, keep_lats=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.utils, "is_sagemaker_mp_enabled", lambda: True)
        refused("SageMaker's model parallelism is not covered", trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.args, "push_to_hub", True)
        refused("hub_strategy", trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Trainer, "_run_epoch")
        refused(r"transformers \S+ is not covered: Trainer has no _run_epoch", trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", lambda self, model, trial, metrics: None)
        refused(r"has no _save_checkpoint\(model, trial\)", trainer)

    enable(trainer)
    refused("already", trainer)
    trainer.train()
    with pytest.raises(chunkpoint.ExistsError, match="pass resume_from_checkpoint=True"):
        trainer.train()
    with pytest.raises(chunkpoint.NotFoundError):
        trainer.train("99")

    class Own(Trainer):
        def _save_rng_state(self, output_dir):
            pass

    with pytest.warns(chunkpoint.CheckpointWarning, match="Own's own _save_rng_state will not"):
        enable(Own(llama(0), TrainingArguments(folder / "own", use_cpu=True, report_to=[])))
