"""A storage writer and a storage reader for torch.distributed.checkpoint (DCP).

    dcp.save(state, storage_writer=Writer("ckpts", run="sft", step=step))
    dcp.load(state, storage_reader=Reader("ckpts", run="sft"))

docs/distributed.md is the manual."""

from ._adapters._dcp_jobs import close
from ._adapters._dcp_reader import Reader
from ._adapters._dcp_writer import Writer

__all__ = ["Reader", "Writer", "close"]
