"""Starts the trainers' jobs by name, so that only the ranks import those libraries."""

import importlib
import signal

import chunkpoint
import gloo_ranks


def _call(rank, name, arguments, keywords):
    module, function = name.split(".")
    return getattr(importlib.import_module(module), function)(*arguments, **keywords)


def job(name, *arguments, ranks=0, **keywords):
    """Rank 0's result."""
    return gloo_ranks.run(ranks, _call, name, arguments, keywords)[0]


def kill(name, *arguments, ranks=0, **keywords):
    ends = gloo_ranks.launch(ranks, _call, name, arguments, keywords)
    assert set(ends) == {gloo_ranks.Died(signal.SIGKILL)}


def kept(store, run):
    with chunkpoint.open(store, run, read_only=True) as opened:
        return {each.step: each for each in opened.checkpoints()}


def after(step, by_step):
    return {each: value for each, value in by_step.items() if each > step}
