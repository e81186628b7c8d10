"""The MPI example, with real MPI processes."""

import numpy as np
import pytest
from safetensors.numpy import load_file

pytestmark = pytest.mark.unsanitized


def test_columns_saved_on_four_ranks_load_as_rows_on_any_number(mpi_shards, cli, store, tmp_path):
    assert mpi_shards(4, "save", store).stdout == "saved on 4 ranks\n"
    for ranks in (1, 3):
        assert mpi_shards(ranks, "load", store).stdout == f"loaded and checked on {ranks} ranks\n"
    cli("export", store, "matrix@100", tmp_path / "whole.safetensors")
    whole = load_file(tmp_path / "whole.safetensors")["weight"]
    np.testing.assert_array_equal(whole, np.arange(700_000, dtype=np.float32).reshape(1000, 700))


def test_damage_stops_every_rank_and_is_named(mpi_shards, store):
    mpi_shards(2, "save", store)
    for pack in store.glob("saves/*/pack-1-*"):
        pack.unlink()
    failed = mpi_shards(2, "load", store, status=1)
    assert 'tensor "weight"' in failed.stderr and "the pack is missing" in failed.stderr
