"""The zoo's jobs under Trainer and under Lightning, with and without the plug-ins."""

import warnings
from pathlib import Path

import chunkpoint.lightning
import chunkpoint.transformers
import lightning
import torch
import transformers
import zoo
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from zoo import SAVED_STEP, Job, assert_same


def _others(job, taken):
    return {name: value for name, value in job.state.items() if name not in taken}


class JobTrainer(transformers.Trainer):
    def __init__(self, job, folder, steps):
        self.job = job
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            save_steps=SAVED_STEP,
            save_strategy="steps" if steps == SAVED_STEP else "no",
            per_device_train_batch_size=1,
            max_grad_norm=0,
            use_cpu=True,
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        optimizers = (job.optimizers[0], job.scheduler)
        super().__init__(job.model, arguments, train_dataset=[{"x": 0}] * 8, optimizers=optimizers)
        self.remove_callback(transformers.PrinterCallback)

    def compute_loss(self, model, inputs, **_):
        return model(self.job.batch(self.state.global_step)).square().mean()

    def finished(self, **options):
        self.train(**options)
        return self.job


class TorchSaveTrainer(JobTrainer):
    """Trainer's own files are safetensors, which cannot hold most of the zoo."""

    def _save_checkpoint(self, model, trial):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder.mkdir(parents=True)
        torch.save(self.job.state_dicts(), folder / "job.pt")
        self.state.save_to_json(folder / "trainer_state.json")

    def _load_from_checkpoint(self, folder, model=None):
        """The weights come with the optimizers, once Accelerate has prepared those."""

    def _load_optimizer_and_scheduler(self, folder):
        if folder is None:
            return
        self.job.load_state_dicts(torch.load(Path(folder, "job.pt"), weights_only=False), False)


def check_trainer(recipe, folder):
    # Trainer counts the parameters, which lazy modules do not know.
    recipe = recipe._replace(
        modules=[
            name.replace("lazy, yet to run", "tied").replace("lazy", "cells")
            for name in recipe.modules
        ]
    )
    if recipe.optimizer == "LBFGS":  # Trainer gives an optimizer no closure
        recipe = recipe._replace(optimizer="SGD")
    TorchSaveTrainer(Job(recipe, 0), folder, SAVED_STEP).train()
    control = TorchSaveTrainer(Job(recipe, 1), folder, SAVED_STEP + 1)
    expected = control.finished(resume_from_checkpoint=True).future()
    for variant in (0, 1):
        job = Job(recipe, variant)
        trainer = JobTrainer(job, folder / "plug-in", SAVED_STEP + variant)
        others = _others(job, ("model", "optim0", "sched"))
        chunkpoint.transformers.enable(trainer, folder / "store", state=others)
        trainer.train(resume_from_checkpoint=True)
        job.state.update(others)
    assert_same(job.future(), expected)


class JobModule(lightning.LightningModule):
    """The job's configs are its hyper-parameters, and its hooks save the rest."""

    def __init__(self, seed, variant=1, config0=None, config1=None):
        super().__init__()
        self.job = job = Job(zoo.recipe(seed), variant)
        self.model, self.automatic_optimization = job.model, False
        given = {"config0": config0, "config1": config1}
        job.state.update((name, value) for name, value in given.items() if value is not None)
        self._own = ["model", "sched", *given, *(f"optim{i}" for i in range(len(job.optimizers)))]
        self.hparams.update(seed=seed, **{name: job.state[name] for name in given})

    def configure_optimizers(self):
        return self.job.optimizers, [self.job.scheduler]

    def training_step(self, batch, index):
        optimizers = self.optimizers()
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        self.job.step(self.current_epoch * SAVED_STEP + index, optimizers)

    def on_save_checkpoint(self, checkpoint):
        saved = self.job.state_dicts()
        checkpoint["rest"] = {name: saved[name] for name in _others(self.job, self._own)}

    def on_load_checkpoint(self, checkpoint):
        self.job.load_state_dicts(checkpoint["rest"])


class OnCPU(TorchCheckpointIO):
    """PyTorch loads no tensor subclass with the function that Lightning gives as map_location."""

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return super().load_checkpoint(path, "cpu", weights_only)


def _fit(module, folder, store=None, ckpt_path=None):
    """A job that resumes has done its one epoch, and so is only restored."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        plugins=[OnCPU()],
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(folder, "own")],
    )
    if store:
        chunkpoint.lightning.enable(trainer, store)
    trainer.fit(module, range(SAVED_STEP), ckpt_path=ckpt_path, weights_only=False)
    return module.job


def check_lightning(recipe, folder):
    seed, store, own, exported = (
        recipe.seed,
        folder / "store",
        folder / "own.ckpt",
        folder / "x.ckpt",
    )
    _fit(JobModule(seed, 0), folder)
    _fit(JobModule(seed, 0), folder / "unused", store)
    with chunkpoint.open(store, read_only=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.load needs weights_only=False")
        run.export("latest", exported)

    expected = _fit(JobModule(seed), folder, ckpt_path=own).future()
    found = _fit(JobModule(seed), folder, store, "last").future()
    assert_same(found, expected, "after a resume")
    found = _fit(JobModule(seed), folder, ckpt_path=exported).future()
    assert_same(found, expected, "after an export")

    expected = JobModule.load_from_checkpoint(own, "cpu", weights_only=False).job.future()
    found = chunkpoint.lightning.load_from_checkpoint(JobModule, store).job.future()
    assert_same(found, expected, "after load_from_checkpoint")
    found = JobModule.load_from_checkpoint(exported, "cpu", weights_only=False).job.future()
    assert_same(found, expected, "after load_from_checkpoint of an export")
