"""What the plug-in needs of Hugging Face's Trainer, and the set-ups that it refuses."""

from __future__ import annotations

import warnings

import transformers
from transformers import Trainer

from .._errors import CheckpointWarning, InvalidError, some
from . import _common

# Each method with its parameters. Checkpointer has one of the same name, with a leading underscore.
WRAPPED = (
    "train resume_from_checkpoint trial ignore_keys_for_eval",
    "get_batch_samples epoch_iterator num_batches device",
    "get_resumed_dataloader dataloader num_batches",
    "_inner_training_loop batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state max_steps num_update_steps_per_epoch num_train_epochs"
    " resume_from_checkpoint trial",
    "_prepare_for_training max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial"
    " ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained"
    " steps_trained_in_current_epoch",
    "_load_rng_state checkpoint",
    "_maybe_log_save_evaluate",
    "_evaluate",
    "_save_checkpoint model trial",
    "_finalize_training",
)
# These read or write a checkpoint's folder, so a subclass's own are not called.
_BYPASSED = (
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_save_scaler",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
)


def check(trainer: Trainer) -> None:
    library = f"transformers {transformers.__version__}"
    _common.require(
        Trainer, library, *WRAPPED, "_load_callback_state", "_load_best_model", "store_flos"
    )
    _common.require(trainer, library, "_train_batch_size", "is_distributed_loading_by_transformers")
    args, accelerator = trainer.args, trainer.accelerator
    strategy = accelerator.distributed_type.value
    if trainer.is_distributed_loading_by_transformers or accelerator.parallelism_config:
        strategy = "tensor or context parallelism"
    elif transformers.utils.is_sagemaker_mp_enabled():
        strategy = "SageMaker's model parallelism"
    if strategy not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED"):
        raise InvalidError(
            f"a Trainer with {strategy} is not covered: "
            "only one process, DDP, FSDP and DeepSpeed are"
        )
    _common.check_device(args.device)
    if args.push_to_hub and args.hub_strategy != "end":
        raise InvalidError(
            'there are no checkpoint folders to push to the Hub: set hub_strategy="end"'
        )


def warn_of_bypassed(trainer: Trainer) -> None:
    kind = type(trainer)
    if own := [n for n in _BYPASSED if getattr(kind, n, None) is not getattr(Trainer, n, None)]:
        warnings.warn(
            f"{kind.__name__}'s own {some(own)} will not be called, as there is no checkpoint "
            "folder: pass what else needs saving in enable(state=...)",
            CheckpointWarning,
            stacklevel=3,
        )
