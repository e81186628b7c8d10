"""The callbacks for trackers, against the real libraries with no server."""

import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import chunkpoint
import mlflow
import numpy as np
import pytest
import torch
import wandb
from chunkpoint import CheckpointWarning
from chunkpoint.trackers import MLflow, TensorBoard, WandB
from torch.utils.tensorboard import SummaryWriter
from tracked import mlflow_curves, tensorboard_curves, wandb_curves, wandb_records, wandb_summary

pytestmark = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")
STATE = {"w": np.ones(4)}
LOSS = "checkpoint/metrics/loss"
PATIENT = {"timeout": 120}


@pytest.fixture(autouse=True)
def uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    mlflow.set_tracking_uri(uri := (tmp_path / "mlruns").as_uri())
    yield uri
    mlflow.end_run()
    mlflow.set_tracking_uri(None)
    wandb.finish()
    wandb.teardown()


def until(ready):
    """A first callback that keeps a commit from the others until the test has moved on."""
    return lambda _: ready.wait(120)


def test_each_tracker_gets_every_save_of_a_job_that_rolls_back(store, uri, tmp_path):
    odd = {"recall@5": 1, "recall#5": 2, "recall_5": 3, "a": 4, "a/b": 5, "..": 6, "x*y": 7}
    writer = SummaryWriter("logs")
    trackers = [MLflow(**PATIENT), WandB(**PATIENT), TensorBoard(writer, **PATIENT)]
    with chunkpoint.open("store", "sft", keep_best=("loss", "min", 9), on_commit=trackers) as run:
        active, settings = mlflow.start_run(), wandb.init().settings
        assert settings.x_disable_meta and settings.x_disable_stats and settings.mode == "offline"
        run.save(10, STATE, {"loss": 3})
        run.save(20, STATE, {"loss": 1})
        run.resume(dict(STATE), 10)
        run.save(15, STATE, {"loss": 2, "norm": math.nan, **odd})
        texts = {"latest": run.checkpoint().address, "best": run.checkpoint("best").address}
    texts = {f"checkpoint/{name}": each for name, each in {**texts, "store": str(store)}.items()}
    wandb.finish()
    logged = mlflow_curves(uri, active.info.run_id)
    for curves in (logged, wandb_curves(tmp_path), tensorboard_curves("logs")):
        assert sorted(curves[LOSS]) == [(10, 3), (15, 2), (20, 1)]
        assert sorted(curves["checkpoint/best_step"]) == [(10, 10), (15, 20), (20, 20)]
        assert math.isnan(curves.pop("checkpoint/metrics/norm")[0][1])
        others = [each for name, each in curves.items() if "/metrics/" in name and name != LOSS]
        assert sorted(others) == [[(15, value)] for value in odd.values()]
        assert curves["checkpoint/metrics/recall_5"] == [(15, 3)]
    (only,) = mlflow.search_runs(output_format="list")
    assert texts.items() <= only.data.tags.items()
    assert texts.items() <= wandb_summary(tmp_path).items()
    axes = {each.name: each.step_metric for each in wandb_records(tmp_path, "metric")}
    assert axes[LOSS] == axes["checkpoint/seconds"] == "checkpoint/step"
    (events,) = (tmp_path / "logs").iterdir()
    assert all(f"    {text}".encode() in events.read_bytes() for text in texts.values())
    writer.close()


@pytest.mark.parametrize("counts_itself", [True, False], ids=["epochs", "calls"])
def test_wandb_keeps_the_programs_own_steps_and_rows(store, tmp_path, counts_itself):
    with wandb.init() as tracked, chunkpoint.open(store, on_commit=WandB(**PATIENT)) as run:
        for epoch in range(3):
            for half in (1, 2):
                run.save(10 * epoch + half, STATE, {"loss": epoch}).wait()
            tracked.log({"loss": -epoch}, step=epoch if counts_itself else None)
    curves = wandb_curves(tmp_path)
    assert curves["loss"] == [(0, 0), (1, -1), (2, -2)]
    assert curves[LOSS] == [(1, 0), (2, 0), (11, 1), (12, 1), (21, 2), (22, 2)]


def test_a_report_goes_to_the_run_of_its_save_though_that_has_ended(store, uri, tmp_path):
    moved_on, writer = threading.Event(), SummaryWriter("logs")
    trackers = [MLflow(**PATIENT), WandB(**PATIENT), TensorBoard(writer, **PATIENT)]
    with chunkpoint.open(store, on_commit=[until(moved_on), *trackers]) as run:
        tracked = wandb.init()
        with mlflow.start_run() as first, writer:
            run.save(1, STATE, {"loss": 3})
        second = mlflow.start_run()
        threading.Timer(0.2, moved_on.set).start()
        tracked.finish()
    assert mlflow_curves(uri, second.info.run_id) == {}
    assert mlflow_curves(uri, first.info.run_id)[LOSS] == [(1, 3)]
    assert wandb_curves(tmp_path)[LOSS] == tensorboard_curves("logs")[LOSS] == [(1, 3)]
    writer.close()


def test_trials_on_threads_share_a_callback_and_report_to_their_own_runs(store, uri):
    tracker, together = pickle.loads(pickle.dumps(MLflow(**PATIENT))), threading.Barrier(2)
    mlflow.search_runs(output_format="list")  # which makes the folder

    def trial(loss):
        with (
            mlflow.start_run() as own,
            chunkpoint.open(store, f"t{loss}", on_commit=tracker) as run,
        ):
            together.wait(120)
            run.save(1, STATE, {"loss": loss})
        return own.info.run_id

    with ThreadPoolExecutor(2) as threads:
        ids = list(threads.map(trial, [1, 2]))
    assert [mlflow_curves(uri, each)[LOSS] for each in ids] == [[(1, 1)], [(1, 2)]]


def test_a_tracker_without_a_run_warns_and_starts_none(store):
    told = []
    with (
        pytest.warns(CheckpointWarning, match="no run of (MLflow|WandB) was active") as warned,
        chunkpoint.open(store, on_commit=[MLflow(), WandB(), told.append]) as run,
    ):
        run.save(1, STATE)
    assert len(warned) == 2 and [each.saved.step for each in told] == [1]
    assert mlflow.search_runs(output_format="list") == [] and wandb.run is None


def test_a_disabled_wandb_run_takes_reports_quietly(store):
    with wandb.init(mode="disabled"), chunkpoint.open(store, on_commit=WandB(**PATIENT)) as run:
        run.save(1, STATE)
        run.save(2, STATE)
        assert len(run.checkpoints()) == 2


def test_a_tracker_that_fails_or_hangs_costs_no_checkpoint(store):
    answers, writer = threading.Event(), SummaryWriter("logs")
    with (
        pytest.warns(CheckpointWarning) as warned,
        mock.patch.object(writer, "add_text", lambda *_: answers.wait(120)),
        chunkpoint.open(
            store, on_commit=[MLflow("0" * 32), TensorBoard(writer, timeout=0.1)]
        ) as run,
    ):
        for step in (1, 2, 3):
            run.save(step, STATE, {"loss": step})
        assert len(run.checkpoints()) == 3
    assert sum("not answering" in str(each.message) for each in warned) >= 3
    assert sum("not found" in str(each.message) for each in warned) == 3
    answers.set()
    deadline = time.monotonic() + 120
    while len(tensorboard_curves("logs").get(LOSS, ())) < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert tensorboard_curves("logs")[LOSS] == [(1, 1), (2, 2), (3, 3)]
    writer.close()


def test_a_program_that_just_ends_reports_all_and_imports_only_its_tracker(python, tmp_path):
    python("""
        import sys, time, numpy, chunkpoint.trackers as trackers, chunkpoint

        trackers.MLflow()
        callbacks = [lambda _: time.sleep(0.1), trackers.WandB(timeout=120)]
        run = chunkpoint.open("store", on_commit=callbacks)
        assert not {"mlflow", "wandb", "tensorboard", "torch"} & sys.modules.keys()
        import wandb

        wandb.init()
        for step in (1, 2, 3):
            run.save(step, {"w": numpy.ones(4)}, {"loss": step})
    """)
    assert wandb_curves(tmp_path)[LOSS] == [(1, 1), (2, 2), (3, 3)]


def test_hugging_faces_trainer_reports_to_the_runs_that_it_starts(store, uri, tmp_path):
    from tiny_models import IDS, llama
    from transformers import Trainer, TrainingArguments

    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "use_cpu": True}
    args = TrainingArguments("out", report_to=["mlflow", "wandb"], **settings)
    trainer = Trainer(llama(), args, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}])
    chunkpoint.transformers.enable(trainer, store, on_commit=[MLflow(**PATIENT), WandB(**PATIENT)])
    trainer.train()
    wandb.finish()
    losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    (only,) = mlflow.search_runs(output_format="list")
    curves = wandb_curves(tmp_path)
    assert mlflow_curves(uri, only.info.run_id)[LOSS] == curves[LOSS] == losses[1::2]
    assert curves["train/loss"] == [(step - 1, loss) for step, loss in losses]


def test_lightning_reports_to_its_loggers(store, uri, tmp_path):
    import lightning
    from lightning.pytorch import loggers

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return (self.weight * batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    flow, board = loggers.MLFlowLogger(tracking_uri=uri), loggers.TensorBoardLogger("logs")
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", logger=[flow, board, loggers.WandbLogger()]
    )
    trackers = [MLflow(flow.run_id, tracking_uri=uri, **PATIENT), WandB(**PATIENT)]
    trackers.append(TensorBoard(board.experiment, **PATIENT))
    chunkpoint.lightning.enable(trainer, store, on_commit=trackers)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2)))
    wandb.finish()
    logged = mlflow_curves(uri, flow.run_id)
    for curves in (logged, wandb_curves(tmp_path), tensorboard_curves(board.log_dir)):
        assert [step for step, _ in curves["checkpoint/seconds"]] == [2, 4]


def test_dcp_reports_from_its_own_thread(store, uri):
    import torch.distributed.checkpoint as dcp

    with mlflow.start_run() as active:
        writer = chunkpoint.dcp.Writer(store, step=5, on_commit=[MLflow(**PATIENT)])
        dcp.async_save({"w": torch.ones(2)}, storage_writer=writer).result()
    chunkpoint.dcp.close()
    assert mlflow_curves(uri, active.info.run_id)["checkpoint/removed_count"] == [(5, 0)]


@pytest.mark.parametrize("kind", [MLflow, WandB, TensorBoard])
def test_a_tracker_says_at_once_what_it_takes(kind):
    with pytest.raises(chunkpoint.InvalidError, match=rf"{kind.__name__}\(\) takes"):
        kind(7)


@pytest.mark.parametrize("on_commit", [MLflow, [print, WandB]])
def test_a_tracker_that_was_not_called_is_refused_at_open(on_commit, store):
    with pytest.raises(chunkpoint.InvalidError, match=r"the class \w+: call it"):
        chunkpoint.open(store, "run", on_commit=on_commit)
