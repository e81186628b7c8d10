"""Training jobs on Lightning."""

import logging
import os
import pickle
import signal
import warnings

import chunkpoint
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from chunkpoint.lightning import enable, load_from_checkpoint
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader
from trainer_parts import (
    TEXTS,
    Counted,
    Overlap,
    Stream,
    deepspeed_on_cpus,
    die,
    digest,
    llama,
    masked,
    store_in,
    zero_config,
)


class Language(pl.LightningModule):
    def __init__(self, seed=0, rate=1e-2, scores=None, shard=False, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = llama(seed)
        self.register_buffer("own_tokens", torch.zeros([]))  # differs by rank
        self.losses, self.validations, self.note = {}, [], None

    def configure_model(self):
        if self.hparams.shard:
            self.net = fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = self.net(batch, labels=batch).loss
        self.own_tokens += batch.sum()
        self.losses[self.trainer.fit_loop.total_batch_idx + 1] = loss.item()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        loss = self.net(batch, labels=batch).loss
        if not self.trainer.sanity_checking:
            self.validations.append(loss.item())
            self.log("score", (self.hparams.scores or {}).get(self.global_step, 0.0))
        self.log("val_loss", loss, sync_dist=True)

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        schedulers = torch.optim.lr_scheduler
        if isinstance(self.trainer.strategy, DeepSpeedStrategy):  # it takes only one
            scheduler = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
            return [optimizer], [scheduler]
        # With this threshold every epoch is a plateau, so one that is missed shows.
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = f"step {self.global_step}"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class Watcher(pl.Callback):
    """Kills the job in the batch after the `dies_at`th."""

    def __init__(self, dies_at=None, overlap=None):
        self.dies_at, self.overlap, self.checkpoints = dies_at, overlap, None
        self.weights = {}

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.dies_at:
            die(self.checkpoints.run)
        if self.overlap and trainer.global_step >= 4:
            self.overlap.went_on.set()

    def on_train_end(self, trainer, module):
        with FullyShardedDataParallel.summon_full_params(module):
            self.final = digest(module)

    def on_validation_start(self, trainer, module):
        if module.hparams.scores:
            self.weights[trainer.global_step] = digest(module)


class Joined(LightningEnvironment):
    """The ranks have been started, and have their process group."""

    creates_processes_externally = True


class FSDPOnCPUs(FSDPStrategy):
    """Lightning offers FSDPStrategy itself to GPUs only."""

    def _setup_model(self, model):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True)


class DeepSpeedOnCPUs(DeepSpeedStrategy):
    """The same goes for DeepSpeedStrategy."""

    def __init__(self):
        deepspeed_on_cpus()
        config = {"zero_allow_untested_optimizer": True, **zero_config(3)}
        super().__init__(config=config, logging_batch_size_per_gpu=4)

    @property
    def root_device(self):
        return torch.device("cpu", 0)

    def setup_environment(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def _loader(data):
    if data == "stream":
        return DataLoader(Stream(), 4, collate_fn=masked)
    if data in ("stateful", "stateful stream"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        if data == "stateful":
            return StatefulDataLoader(TEXTS, 4, shuffle=True, collate_fn=masked)
        return StatefulDataLoader(Counted(), 4, collate_fn=masked)
    options = {}
    if data == "workers":
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        options["generator"] = torch.Generator().manual_seed(torch.initial_seed())
    return DataLoader(TEXTS, 4, shuffle=True, collate_fn=masked, **options)


def make(folder, callbacks=(), strategy="auto", **settings):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("error", chunkpoint.CheckpointWarning)
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
        kinds = {"auto": DDPStrategy, "fsdp": FSDPOnCPUs, "parallel": ModelParallelStrategy}
        kind = {**kinds, "deepspeed": DeepSpeedOnCPUs}[strategy]
        sizes = {"data_parallel_size": dist.get_world_size(), "tensor_parallel_size": 1}
        strategy = kind(**(sizes if strategy == "parallel" else {}))
        settings.update(devices=dist.get_world_size(), plugins=[Joined()])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "default_root_dir": folder / "out",
        **settings,
    }
    return pl.Trainer(callbacks=list(callbacks), strategy=strategy, **quiet, **settings)


def fit(
    folder,
    run,
    resume="last",
    dies_at=None,
    seed=0,
    saving=({"every_n_train_steps": 2},),
    data=None,
    scores=None,
    patience=None,
    averaging=False,
    options=(),
    **settings,
):
    """Without `run`, Lightning saves in its own way."""
    watcher = Watcher(dies_at)
    callbacks = [watcher, *(ModelCheckpoint(**each) for each in saving)]
    callbacks += [EarlyStopping("score", patience=patience, mode="max")] if patience else []
    callbacks += [WeightAveraging()] if averaging else []
    trainer = make(folder, callbacks, enable_checkpointing=bool(saving), **settings)
    module = Language(seed, scores=scores, shard=settings.get("strategy") == "parallel")
    if run:
        watcher.checkpoints = enable(trainer, store_in(folder, options), run, **dict(options))
    trainer.fit(module, _loader(data), DataLoader(TEXTS[:4], 4), ckpt_path=run and resume)
    done = {
        "losses": dict(module.losses),
        "validations": list(module.validations),
        "weights": dict(watcher.weights),
        "final": getattr(watcher, "final", None),
        "note": module.note,
        "counts": (trainer.global_step, trainer.current_epoch),
    }
    if run and scores:
        best = trainer.checkpoint_callback
        done["best"] = (best.best_model_path, best.best_model_score.item())
        trainer.test(dataloaders=DataLoader(TEXTS[:4], 4), verbose=False)
        done["tested"] = digest(module)
    return done


def validate(folder, run, ref, **settings):
    trainer = make(folder, **settings)
    enable(trainer, folder / "store", run)
    module = Language(7, shard=settings.get("strategy") == "parallel")
    trainer.validate(module, DataLoader(TEXTS[:4], 4), ckpt_path=ref, verbose=False)
    return trainer.ckpt_path, digest(module)


def files_in_and_out(folder):
    saving, store, last = [{"save_last": True}], folder / "store", "out/checkpoints/last.ckpt"
    old = fit(folder, None, saving=saving, max_epochs=1)
    chunkpoint.import_checkpoint(folder / last, store, "imported", 6)
    assert digest(load_from_checkpoint(Language, store, "imported")) == old["final"]
    assert validate(folder, "imported", "last") == ("imported@6", old["final"])

    moved = fit(folder, "moved", saving=saving, max_epochs=2, seed=1)
    assert fit(folder, "named", str(folder / last), saving=saving, max_epochs=2, seed=1) == moved
    (folder / last).unlink()
    imported = fit(folder, "imported", saving=saving, max_epochs=2, seed=1)
    assert min(moved["losses"]) == 7 and imported == moved

    with chunkpoint.open(store, "moved") as run:
        run.export("latest", folder / "out.ckpt")
    assert digest(Language.load_from_checkpoint(folder / "out.ckpt")) == moved["final"]
    module, trainer = Language(), make(folder, enable_checkpointing=False)
    trainer.fit(module, _loader(None), DataLoader(TEXTS[:4], 4), ckpt_path=folder / "out.ckpt")
    assert list(module.losses) == list(range(13, 19))


def apart(folder, options, **settings):
    fit(folder, "run", max_steps=3, options=options, **settings)
    return fit(folder, "run", max_steps=6, options=options, seed=1, **settings)


def hyperparameters(folder):
    trainer = make(folder, max_epochs=1)
    enable(trainer, folder / "store")
    module = Language(3, rate=0.25, activation=torch.tanh)
    with pytest.warns(chunkpoint.CheckpointWarning, match="not saved.*activation"):
        trainer.fit(module, _loader(None), DataLoader(TEXTS[:4], 4))
    loaded = load_from_checkpoint(Language, folder / "store", "default@6", activation=abs)
    assert digest(loaded) == digest(module)
    with chunkpoint.open(folder / "store") as run:
        run.export("latest", folder / "exported", only="model.net.", strip="model.net.")
    assert digest(type(module.net).from_pretrained(folder / "exported")) == digest(module.net)
    return loaded.hparams.rate, loaded.hparams.activation, loaded.note


def terminated(folder):
    def terminate(trainer, *_):
        if trainer.global_step == 1:
            signal.raise_signal(signal.SIGTERM)

    trainer = make(folder, [pl.callbacks.LambdaCallback(on_train_batch_start=terminate)])
    enable(trainer, folder / "store", "run")
    with pytest.raises(SystemExit):
        trainer.fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4))


def rescaled_as_it_stops(folder):
    def rescale(trainer, module):
        module.net.lm_head.weight.data.mul_(2)

    hook = pl.callbacks.LambdaCallback(on_train_epoch_end=rescale)
    trainer, module = make(folder, [hook], max_steps=4, limit_val_batches=0), Language()
    enable(trainer, folder / "store", "run")
    trainer.fit(module, _loader(None))
    assert digest(load_from_checkpoint(Language, folder / "store", "run")) == digest(module)


def in_two_stages(folder):
    """Each trains other layers, so neither checkpoint has all of the other's moments."""
    trainer, module = make(folder), Language()
    enable(trainer, folder / "store", "run")
    for epochs, layers in enumerate(["mlp", "self_attn"], 1):
        for name, parameter in module.named_parameters():
            parameter.requires_grad = layers in name
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, _loader(None), DataLoader(TEXTS[:4], 4))


def overlaps(folder):
    overlap = Overlap()
    saving = ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)
    trainer = make(folder, [Watcher(overlap=overlap), saving], max_steps=8)
    enable(trainer, on_commit=overlap)
    trainer.fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4))
    return overlap.seen


def fails_at_the_end(folder):
    trainer = make(folder, max_epochs=1)
    enable(trainer, min_free="1000TB")
    with pytest.raises(chunkpoint.NoSpaceError):
        trainer.fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4))
    return trainer.global_step


def pickled(folder):
    """As ddp_spawn sends a trainer to its ranks."""
    trainer = make(folder, max_epochs=1)
    enable(trainer, folder / "store")
    pickle.loads(pickle.dumps(trainer)).fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4))


def refusals(folder):
    def refused(message, trainer, kind=chunkpoint.InvalidError, ref=None, **options):
        with pytest.raises(kind, match=message):
            enable(trainer, **options)
            trainer.fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4), ckpt_path=ref)

    refused("is not a Lightning Trainer", Language())
    refused("no option keep_lats", make(folder), keep_lats=2)
    trainer = make(folder)
    trainer._accelerator_connector.strategy = object.__new__(pl.strategies.XLAStrategy)
    refused("XLAStrategy is not covered", trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(pl.loops._FitLoop, "on_advance_end")
        refused(r"Lightning \S+ is not covered: _FitLoop has no on_advance_end", make(folder))
    refused("has none", make(folder, enable_checkpointing=False))
    refused('monitors "accuracy"', make(folder, [ModelCheckpoint(monitor="accuracy")]))

    trainer = make(folder, [ModelCheckpoint(save_weights_only=True)], max_epochs=1)
    enable(trainer)
    trainer.fit(Language(), _loader(None), DataLoader(TEXTS[:4], 4))
    refused("already", trainer)
    refused('pass ckpt_path="last"', make(folder), chunkpoint.ExistsError)
    refused("saved with save_weights_only", make(folder), ref="last")
    refused("99", make(folder), chunkpoint.NotFoundError, ref="99")
