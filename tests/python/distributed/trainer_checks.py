"""Starts the trainers' jobs by name, so that only the ranks' server imports them."""

import importlib
import pickle
import signal

import chunkpoint
import gloo_ranks


def _module_of(name):
    return name.split(".")[:1]


def _call(rank, name, arguments, keywords):
    module, function = name.split(".")
    return getattr(importlib.import_module(module), function)(*arguments, **keywords)


def job(name, *arguments, ranks=0, **keywords):
    """Rank 0's result."""
    return gloo_ranks.run(ranks, _call, name, arguments, keywords, imports=_module_of(name))[0]


def kill(name, *arguments, ranks=0, **keywords):
    ends = gloo_ranks.launch(ranks, _call, name, arguments, keywords, imports=_module_of(name))
    assert set(ends) == {gloo_ranks.Died(signal.SIGKILL)}


def _whole_then_doomed(rank, name, folder, whole, doomed):
    (folder / f"whole{rank}").write_bytes(pickle.dumps(_call(rank, name, (folder, None), whole)))
    _call(rank, name, (folder, "run"), doomed)


def whole_and_resumed(name, folder, deaths, never_saving, ranks=0, **settings):
    """The results of a job without Chunkpoint, and of one that is killed at each of `deaths`.

    The first two share their processes, whose start costs as much as the training."""
    jobs = ({**settings, **never_saving}, {**settings, "dies_at": deaths[0]})
    ends = gloo_ranks.launch(
        ranks, _whole_then_doomed, name, folder, *jobs, imports=_module_of(name)
    )
    assert set(ends) == {gloo_ranks.Died(signal.SIGKILL)}
    for death in deaths[1:]:
        kill(name, folder, "run", ranks=ranks, seed=death, dies_at=death, **settings)
    resumed = job(name, folder, "run", ranks=ranks, seed=99, **settings)
    return pickle.loads((folder / "whole0").read_bytes()), resumed


def kept(store, run):
    with chunkpoint.open(store, run, read_only=True) as opened:
        return {each.step: each for each in opened.checkpoints()}


def after(step, by_step):
    return {each: value for each, value in by_step.items() if each > step}
