"""Real modules for the differential test. Each maps a batch of WIDTH features to another."""

import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import bitsandbytes as bnb
import peft
import torch
import torchmetrics
import transformers
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torchao import quantization as ao
from torchao.quantization import qat as ao_qat

WIDTH = 64


class Block(nn.Module):
    """Gives `inner` its input in a shape that it takes, and adds whatever comes out to that."""

    def __init__(self, inner, shape=(WIDTH,), call=None):
        super().__init__()
        self.inner, self.shape, self.call = inner, shape, call

    def forward(self, x):
        given = x.view(-1, *self.shape)
        out = self.call(self.inner, given) if self.call else self.inner(given)
        out = (out[0] if isinstance(out, tuple) else out).float().flatten()
        return x + out.repeat(-(-x.numel() // len(out)))[: x.numel()].view_as(x).tanh()


def chain(shape, *modules, call=None):
    return nn.Sequential(*(Block(each, shape, call) for each in modules))


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def tokens(x):
    return (x.detach()[:, :6] * 50).long() % 16


def on_tokens(module, x):
    return module(tokens(x))


def without_gradient(module, x):
    with torch.no_grad():
        return module(x.detach())


def twice(module, x):
    return module(x, x)


def in_own_dtype(module, x):
    return module(x.to(module.weight.dtype)).real


class Late(nn.Module):
    """Uses `inner` only from its fourth call, which comes after the save."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += self.training
        return self.inner(x) if self.calls > 3 else x


@dataclasses.dataclass
class Tally:
    calls: int
    means: list


class WithExtraState(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.tally = Tally(0, [])

    def forward(self, x):
        if self.training:
            self.tally = Tally(self.tally.calls + 1, [*self.tally.means, x.detach().mean(0)])
        return super().forward(x) * self.tally.calls + sum(self.tally.means)

    def get_extra_state(self):
        return {"calls": self.tally.calls, "means": self.tally.means}

    def set_extra_state(self, state):
        self.tally = Tally(state["calls"], list(state["means"]))


class WithRecordAsExtraState(WithExtraState):
    def get_extra_state(self):
        return self.tally

    def set_extra_state(self, state):
        self.tally = state


class WithTensorAsExtraState(WithExtraState):
    def get_extra_state(self):
        return torch.stack(self.tally.means) if self.tally.means else torch.empty(0, device="cpu")

    def set_extra_state(self, state):
        self.tally = Tally(len(state), list(state))


class Versioned(nn.Linear):
    """Version 2 keeps the logarithm of its gain, under the name that version 1 had for the gain."""

    def __init__(self, version):
        super().__init__(WIDTH, WIDTH)
        self._version = version
        self.register_buffer("gain", torch.rand(WIDTH) + 1)

    def forward(self, x):
        return super().forward(x) * (self.gain.exp() if self._version > 1 else self.gain)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < self._version:
            state[prefix + "gain"] = state[prefix + "gain"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Renamed(nn.Linear):
    """Its buffer was once called "gamma", and it had an "unused" one and no "shift"."""

    def __init__(self, is_old):
        super().__init__(WIDTH, WIDTH)
        self.names = ("gamma", "unused") if is_old else ("scale", "shift")
        for name in self.names:
            self.register_buffer(name, torch.rand(WIDTH))
        if not is_old:
            self.register_load_state_dict_pre_hook(self.migrate)

    @staticmethod
    def migrate(_module, state, prefix, *_):
        if prefix + "gamma" in state:
            state[prefix + "scale"] = state.pop(prefix + "gamma")
            state[prefix + "shift"] = torch.ones_like(state.pop(prefix + "unused"))

    def forward(self, x):
        return super().forward(x) * getattr(self, self.names[0]) + getattr(self, self.names[1])


class Growing(nn.Module):
    """A memory bank that gains a row with each step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1, WIDTH))

    def forward(self, x):
        if self.training:
            self.bank = torch.cat([self.bank, x.detach()[:1]])
        return x * self.bank.mean(0)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.bank = torch.empty_like(state[prefix + "bank"])
        super()._load_from_state_dict(state, prefix, *rest)


def stored_transposed():
    def on_save(_module, state, prefix, _metadata):
        state[prefix + "kernel"] = state.pop(prefix + "weight").t().contiguous()

    def on_load(_module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()

    layer = linear()
    layer.register_state_dict_post_hook(on_save)
    layer.register_load_state_dict_pre_hook(on_load)
    return Block(layer)


def cached_by_hook():
    """What the forward pass uses is in no state dict, and a hook computes it after each load."""

    def refresh(module, _=None):
        module.cache = module.table.cumsum(0)

    layer = linear()
    layer.register_buffer("table", torch.rand(WIDTH))
    layer.register_load_state_dict_post_hook(refresh)
    refresh(layer)
    return Block(layer, call=lambda module, x: module(x) + module.cache)


def keeping_its_own():
    """Its table comes from its arguments, so a saved one is ignored."""

    def keep(module, state, prefix, *_):
        state[prefix + "table"] = module.table

    layer = linear()
    layer.register_buffer("table", torch.rand(WIDTH))
    layer.register_load_state_dict_pre_hook(keep)
    return Block(layer, call=lambda module, x: module(x) + module.table)


def tied():
    table, head = nn.Embedding(16, WIDTH), nn.Linear(WIDTH, 16)
    head.weight = table.weight
    return nn.Sequential(Block(table, call=on_tokens), Block(head))


def shared_module():
    block = Block(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)))
    return nn.Sequential(block, block)


def odd_buffers():
    layer = linear()
    layer.register_buffer("graph", (torch.rand(WIDTH, WIDTH) * torch.eye(WIDTH)).to_sparse())
    layer.register_buffer("mask", torch.rand(WIDTH) < 0.5)
    layer.register_buffer("narrow", torch.rand(WIDTH).to(torch.float8_e4m3fn))
    layer.register_buffer("empty", torch.empty(0, 3))
    layer.register_buffer("absent", None)
    layer.register_buffer("ramp", torch.arange(WIDTH), persistent=False)
    return Block(
        layer,
        call=lambda m, x: (m.graph @ m(x).t()).t() * m.mask + m.narrow.float() + m.ramp / WIDTH,
    )


def parameter_containers():
    holder = nn.ModuleDict({"0": linear(bias=False).requires_grad_(False)})
    holder.listed = nn.ParameterList([torch.rand(WIDTH), torch.rand(())])
    holder.keyed = nn.ParameterDict({"b": torch.rand(1), "a": torch.rand(WIDTH)})
    return Block(
        holder, call=lambda m, x: m["0"](x) * m.listed[0] * m.listed[1] + sum(m.keyed.values())
    )


def pruned():
    one, other = linear(), linear()
    prune.l1_unstructured(one, "weight", 0.5)
    prune.random_unstructured(one, "bias", 0.5)
    prune.ln_structured(other, "weight", 0.25, n=2, dim=0)
    return chain((WIDTH,), one, other)


def constrained():
    layer = nn.Linear(8, 8)
    parametrize.register_parametrization(layer, "bias", nn.Softplus())
    return chain((8, 8), layer, parametrizations.orthogonal(nn.Linear(8, 4)))


def newer_weight_norm(is_saving):
    norm = nn.utils.weight_norm if is_saving else parametrizations.weight_norm
    return Block(norm(linear()))


def quantizable(backend, aware):
    model = quantization.QuantWrapper(
        nn.Sequential(
            nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8)
        )
    ).train(aware)
    default = quantization.get_default_qat_qconfig if aware else quantization.get_default_qconfig
    model.qconfig = default(backend)
    fuse = quantization.fuse_modules_qat if aware else quantization.fuse_modules
    fuse(model.module, ["0", "1", "2"], inplace=True)
    return (quantization.prepare_qat if aware else quantization.prepare)(model, inplace=True)


def converted():
    model = quantizable("fbgemm", aware=True)
    model(torch.randn(4, 4, 4, 4))
    return Block(quantization.convert(model.eval()), (4, 4, 4), without_gradient)


def dynamic(*layers, dtype=torch.qint8):
    quantized = quantization.quantize_dynamic(nn.Sequential(*layers), dtype=dtype)
    return chain((4, 16), *quantized, call=without_gradient)


def by_torchao(config, dtype=torch.float32):
    model = nn.Sequential(linear(dtype=dtype))
    ao.quantize_(model, config)
    return Block(model, call=lambda module, x: without_gradient(module, x.to(dtype)))


def torchao_aware():
    model = nn.Sequential(linear())
    weights = ao_qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    ao.quantize_(model, ao_qat.QATConfig(weight_config=weights, step="prepare"))
    return Block(model)


def by_bitsandbytes(layer):
    layer.load_state_dict(linear().state_dict())
    return Block(layer.to("cpu"), call=without_gradient)


def measured():
    def call(metrics, x):
        one, other = x.detach()[:, 0], x.detach()[:, 1]
        metrics["seen"].update(one)
        metrics["mean"].update(other)
        metrics["both"].update(one, other)
        results = [metrics["seen"].compute().sum(), metrics["mean"].compute()]
        return torch.stack([*results, *metrics["both"].compute().values()])

    both = [torchmetrics.SpearmanCorrCoef(), torchmetrics.MeanSquaredError()]
    metrics = {
        "seen": torchmetrics.CatMetric(),
        "mean": torchmetrics.MeanMetric(),
        "both": torchmetrics.MetricCollection(both),
    }
    for each in metrics.values():
        each.persistent(True)
    return Block(nn.ModuleDict(metrics), call=call)


_TINY = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(**options):
    config = transformers.LlamaConfig(**_TINY, intermediate_size=16, **options)
    return transformers.LlamaForCausalLM(config)


def bert():
    config = transformers.BertConfig(**_TINY, intermediate_size=16, max_position_embeddings=8)
    return transformers.BertForMaskedLM(config)


def language(model):
    return Block(model, call=lambda module, x: module(input_ids=tokens(x)).logits)


def adapted(config):
    return language(peft.get_peft_model(llama(), copy.deepcopy(config)))


class Kind(NamedTuple):
    """With `changes`, `build` is told whether it is for the saving job, whose code is older."""

    build: Callable
    on_meta: bool = True  # whether its library can build it there, and use it after a load
    copies: bool = True  # whether it can be deep-copied, and have its parameters averaged
    changes: bool = False


def _fixed(build):
    return Kind(build, on_meta=False, copies=False)


MODULES = {
    "batch norms": Kind(
        lambda: nn.Sequential(
            Block(nn.BatchNorm1d(WIDTH, momentum=None)),
            chain((4, 4, 4), nn.BatchNorm2d(4, affine=False), nn.SyncBatchNorm(4)),
            Block(nn.BatchNorm3d(2, track_running_stats=False), (2, 2, 4, 4)),
        )
    ),
    "other norms": Kind(
        lambda: chain(
            (4, 16),
            nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
            nn.InstanceNorm1d(4),
            nn.GroupNorm(2, 4),
            nn.LayerNorm(16),
            nn.RMSNorm(16),
        )
    ),
    "convolutions": Kind(
        lambda: nn.Sequential(
            chain((4, 16), nn.Conv1d(4, 4, 3, groups=2), nn.ConvTranspose1d(4, 2, 2), nn.PReLU(4)),
            Block(nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last), (4, 4, 4)),
            chain((2, 2, 4, 4), nn.Conv3d(2, 2, 2), nn.Dropout3d(0.2)),
        )
    ),
    "recurrent": Kind(
        lambda: chain(
            (4, 16),
            nn.LSTM(16, 8, 2, bidirectional=True, proj_size=4),
            nn.GRU(16, 8),
            nn.RNN(16, 8, bias=False),
        )
    ),
    "cells": Kind(
        lambda: chain((WIDTH,), nn.LSTMCell(WIDTH, 4), nn.GRUCell(WIDTH, 4), nn.RNNCell(WIDTH, 4))
    ),
    "attention": Kind(
        lambda: nn.Sequential(
            Block(nn.MultiheadAttention(16, 2, add_bias_kv=True), (4, 16), lambda m, x: m(x, x, x)),
            chain((4, 16), nn.Transformer(16, 2, 1, 1, 16), nn.Bilinear(16, 16, 2), call=twice),
        )
    ),
    "embeddings": Kind(
        lambda: chain(
            (WIDTH,), nn.Embedding(16, 8, padding_idx=0), nn.EmbeddingBag(16, 8), call=on_tokens
        )
    ),
    "sparse embeddings": Kind(lambda: Block(nn.Embedding(16, 8, sparse=True), call=on_tokens)),
    "losses": Kind(
        lambda: nn.Sequential(
            Block(
                nn.AdaptiveLogSoftmaxWithLoss(WIDTH, 16, [4, 8]),
                call=lambda m, x: m.log_prob(x),
            ),
            Block(nn.CrossEntropyLoss(torch.rand(WIDTH)), call=lambda m, x: m(x, tokens(x)[:, 0])),
        )
    ),
    "dtypes": Kind(
        lambda: chain(
            (WIDTH,), linear(dtype=torch.bfloat16), linear(dtype=torch.float64), call=in_own_dtype
        )
    ),
    "parameter containers": Kind(parameter_containers),
    "odd buffers": _fixed(odd_buffers),
    "lazy": Kind(
        lambda: chain((4, 16), nn.LazyLinear(8), nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d()),
        on_meta=False,
        copies=False,
    ),
    "lazy, yet to run": _fixed(
        lambda: Block(Late(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())))
    ),
    "parametrizations": Kind(constrained, on_meta=False),
    "weight norm": Kind(lambda: Block(parametrizations.weight_norm(linear()))),
    "spectral norm": Kind(lambda: Block(parametrizations.spectral_norm(linear()))),
    "old weight norm": Kind(lambda: Block(nn.utils.weight_norm(linear())), copies=False),
    "old spectral norm": Kind(lambda: Block(nn.utils.spectral_norm(linear())), copies=False),
    "pruned": Kind(pruned, copies=False),
    "tied": Kind(tied),
    "shared module": Kind(shared_module),
    "extra state": Kind(lambda: Block(WithExtraState())),
    "record as extra state": Kind(lambda: Block(WithRecordAsExtraState())),
    "tensor as extra state": Kind(lambda: Block(WithTensorAsExtraState())),
    "versioned": Kind(lambda: Block(Versioned(2))),
    "older version": Kind(lambda saving: Block(Versioned(1 if saving else 2)), changes=True),
    "older names": Kind(lambda saving: Block(Renamed(saving)), changes=True, copies=False),
    "growing": Kind(lambda: Block(Growing()), copies=False),
    "renaming hooks": Kind(stored_transposed),
    "keeping its own": _fixed(keeping_its_own),
    "cache": Kind(cached_by_hook),
    "QAT": _fixed(lambda: Block(quantizable("fbgemm", aware=True), (4, 4, 4))),
    "observed": _fixed(lambda: Block(quantizable("fbgemm", aware=False), (4, 4, 4))),
    "converted": _fixed(converted),
    "dynamic": _fixed(lambda: dynamic(nn.Linear(16, 8), nn.LSTM(16, 8))),
    "dynamic, half": _fixed(lambda: dynamic(nn.Linear(16, 8), dtype=torch.float16)),
    "torchao int8": _fixed(lambda: by_torchao(ao.Int8WeightOnlyConfig())),
    "torchao int8 activations": _fixed(
        lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig())
    ),
    "torchao int4": _fixed(lambda: by_torchao(ao.IntxWeightOnlyConfig(torch.int4))),
    "torchao float8": _fixed(lambda: by_torchao(ao.Float8WeightOnlyConfig(), torch.bfloat16)),
    "torchao QAT": Kind(torchao_aware),
    "bitsandbytes int8": _fixed(
        lambda: by_bitsandbytes(bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False))
    ),
    "bitsandbytes embedding": Kind(lambda: Block(bnb.nn.StableEmbedding(16, 8), call=on_tokens)),
    "metrics": _fixed(measured),
    "Llama": Kind(lambda: language(llama(tie_word_embeddings=True))),
    "BERT": Kind(lambda: language(bert())),
    "LoRA": Kind(
        lambda: adapted(peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"])),
        on_meta=False,
    ),
    "IA3": Kind(lambda: adapted(peft.IA3Config())),
    "older weight norm": Kind(newer_weight_norm, copies=False, changes=True),
}
