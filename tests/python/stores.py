"""A store's objects, as a purge or a person reaches them: behind Chunkpoint's back."""

import os
from pathlib import Path

import botocore.session
import chunkpoint
import numpy as np


def weights(seed):
    """Large enough to be reused, were it saved twice."""
    return np.random.default_rng(seed).standard_normal(50_000, np.float32)


def steps_in(store, run="default"):
    with chunkpoint.open(store, run, group=False, read_only=True) as opened:
        return [each.step for each in opened.checkpoints()]


def _bucket(store):
    bucket, prefix = store.removeprefix("s3://").split("/", 1)
    client = botocore.session.get_session().create_client(
        "s3", region_name="us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"]
    )
    return client, bucket, prefix + "/"


def objects(store, under=""):
    """Their keys, in order. `store` is a Path or an s3:// address."""
    if isinstance(store, Path):
        # Unlike rglob, os.walk passes over a folder that cleanup removes meanwhile.
        files = [
            Path(folder, name) for folder, _, names in os.walk(store / under) for name in names
        ]
        return sorted(str(each.relative_to(store)) for each in files)
    client, bucket, prefix = _bucket(store)
    found = client.list_objects_v2(Bucket=bucket, Prefix=prefix + under).get("Contents", [])
    return [each["Key"].removeprefix(prefix) for each in found]


def delete(store, *keys):
    for key in keys:
        if isinstance(store, Path):
            (store / key).unlink()
        else:
            client, bucket, prefix = _bucket(store)
            client.delete_object(Bucket=bucket, Key=prefix + key)


def packs(store, save):
    return [key for key in objects(store, f"saves/{save}/") if "/pack-" in key]


def lose_last_record(store):
    delete(store, objects(store, "log/")[-1])
