"""Real optimizers and schedulers for the differential test."""

from functools import partial

import bitsandbytes as bnb
import torch
import transformers
from torch import optim
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR
from torchao import optim as ao


class Counting(optim.SGD):
    """Its state dict has more than the usual two keys."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.9)
        self.steps = 0
        self.register_step_post_hook(lambda *_: setattr(self, "steps", self.steps + 1))

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)


OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9, nesterov=True),
    "SGD, fused": partial(optim.SGD, momentum=0.5, fused=True),
    "Adam": partial(optim.Adam, amsgrad=True),
    "AdamW, fused": partial(optim.AdamW, fused=True),
    "AdamW, foreach": partial(optim.AdamW, foreach=True),
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1),
    "Adamax": optim.Adamax,
    "ASGD": partial(optim.ASGD, t0=1),
    "LBFGS": partial(optim.LBFGS, max_iter=2, history_size=3),
    "Muon": optim.Muon,
    "NAdam": optim.NAdam,
    "RAdam": partial(optim.RAdam, foreach=True),
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Rprop": optim.Rprop,
    "counting": Counting,
    "transformers Adafactor": partial(transformers.Adafactor, relative_step=False, beta1=0.9),
    "torchao AdamW8bit": ao.AdamW8bit,
    "torchao AdamW4bit": ao.AdamW4bit,
    "torchao AdamFp8": ao.AdamFp8,
    "bitsandbytes AdamW8bit": bnb.optim.AdamW8bit,
    "bitsandbytes Lion8bit": bnb.optim.Lion8bit,
}
# For what the first cannot take.
SPARSE_OPTIMIZERS = [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, momentum=0.9)]


def takes(name, parameter):
    if torch.nn.parameter.is_lazy(parameter):
        return name in ("SGD", "Adam", "Adamax", "RMSprop", "NAdam")
    if name == "Muon":
        return parameter.ndim == 2
    if name == "LBFGS" or "fused" in name or name.startswith(("torchao", "bitsandbytes")):
        return parameter.dtype == torch.float32 and parameter.is_contiguous()
    return True


def make_optimizer(name, named, draw):
    """`draw` chooses how the parameters and the rate are given."""
    is_named, is_grouped, is_tensor = (draw.random() < 0.4 for _ in range(3))
    given = named if is_named else [parameter for _, parameter in named]
    rate = 0.01
    if is_tensor and name in ("SGD", "Adam", "AdamW, fused", "Adamax", "NAdam", "RMSprop"):
        rate = torch.tensor(rate, device="cpu")
    if is_grouped and name != "LBFGS":
        given = [{"params": given[1::2], "name": "odd"}, {"params": given[::2], "eps": 1e-6}]
        if name.endswith("Adafactor") or len(named) < 2:
            given = [{"params": each["params"]} for each in given if each["params"]]
    return OPTIMIZERS[name](given, lr=rate)


class Decay:
    """A function with state, which LambdaLR saves."""

    def __init__(self):
        self.calls = 0

    def __call__(self, _):
        self.calls += 1
        return 1 / (1 + self.calls)


def _cycles(optimizer):
    return "momentum" in optimizer.defaults or "betas" in optimizer.defaults


def _nested(optimizer):
    phases = lr.SequentialLR(optimizer, [lr.LinearLR(optimizer), lr.StepLR(optimizer, 1)], [3])
    return lr.ChainedScheduler([phases, lr.ExponentialLR(optimizer, 0.9)])


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, Decay()),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, lambda step: 1 - step / 20),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [1, 3, 3]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=3),
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9, 2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 1, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.001, 0.01, 3, cycle_momentum=_cycles(o)),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.01, 20, cycle_momentum=_cycles(o)),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, threshold=0.9),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), lr.StepLR(o, 1)], [1]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.StepLR(o, 3)]),
    "nested": _nested,
    "SWALR": lambda o: SWALR(o, 0.001, 5),
    "transformers cosine": lambda o: transformers.get_cosine_schedule_with_warmup(o, 1, 9),
}
