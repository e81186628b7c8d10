"""What the trackers have written, read back without a server."""

import json
import struct
from pathlib import Path


def tensorboard_curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    names = events.Tags()["scalars"]
    return {name: [(point.step, point.value) for point in events.Scalars(name)] for name in names}


def mlflow_curves(uri, run_id):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return {
        name: [(point.step, point.value) for point in client.get_metric_history(run_id, name)]
        for name in client.get_run(run_id).data.metrics
    }


def wandb_records(folder, kind):
    """Of the one offline run in a folder. Its file is a LevelDB log with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, place = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if place in (1, 4):  # a whole record, or its last piece
            records.append(Record.FromString(pieces))
            pieces = b""
    return [getattr(each, kind) for each in records if each.HasField(kind)]


def _values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def wandb_curves(folder):
    """Against the checkpoint's step for Chunkpoint's names, and against W&B's own for others."""
    curves = {}
    for record in wandb_records(folder, "history"):
        row = _values(record.item)
        for name, value in row.items():
            step = row["checkpoint/step"] if name.startswith("checkpoint/") else record.step.num
            curves.setdefault(name, []).append((step, value))
    return curves


def wandb_summary(folder):
    return _values(item for each in wandb_records(folder, "summary") for item in each.update)
