"""Random jobs go on, after every route through Chunkpoint, as they do after torch.save.

A failure names its seed. CHUNKPOINT_TEST_SEEDS=500 runs that many, and 40:41 only the seed 40."""

import os
import warnings
from functools import cached_property

import chunkpoint
import chunkpoint.dcp
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zoo
import zoo_trainers
from zoo import SAVED_STEP, Job, assert_same

_BOUNDS = os.environ.get("CHUNKPOINT_TEST_SEEDS", str(zoo.COVERING))
SEEDS = range(*map(int, _BOUNDS.split(":")))

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning"),
]


@pytest.fixture(scope="module", autouse=True)
def eagerly():
    """torchao's optimizers would compile their steps."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Case:
    """One job, saved by Chunkpoint and by torch.save, and what comes of the latter."""

    def __init__(self, seed, folder):
        self.recipe, self.store, self.file = zoo.recipe(seed), folder / "store", folder / "job.pt"
        self.saver = Job(self.recipe, 0).trained()
        with chunkpoint.open(self.store) as run:
            run.save(SAVED_STEP, self.saver.state)
        torch.save(self.saver.state_dicts(), self.file)

    def saved(self):
        return torch.load(self.file, weights_only=False)

    @cached_property
    def expected(self):
        return self.fresh().load_state_dicts(self.saved()).future()

    def fresh(self, **options):
        return Job(self.recipe, 1, **options)

    def opened(self):
        return chunkpoint.open(self.store, read_only=True)

    def check(self, job):
        if (found := job.future()) != self.expected:
            uncast = self.fresh().load_state_dicts(self.saved(), casts=False).future()
            assert_same(found, uncast, f"from torch.save in {self.recipe}")


@pytest.fixture(scope="module", params=SEEDS, ids="seed={}".format)
def case(request, tmp_path_factory):
    print(zoo.recipe(request.param))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Case(request.param, tmp_path_factory.mktemp("case"))


def take_whole(job, saved):
    """Gives it a tree that Chunkpoint made, which has one loader's state for each rank."""
    saved = {**saved, "model": zoo.with_wrappers(saved["model"], job.model)}
    if "loader" in saved:
        (saved["loader"],) = saved["loader"]
    return job.load_state_dicts(saved)


def test_the_default_seeds_have_every_part():
    recipes = [zoo.recipe(seed) for seed in range(zoo.COVERING)]
    assert {name for each in recipes for name in each.modules} == set(zoo.MODULES)
    assert {name for each in recipes for name in each.wrappers} == set(zoo.WRAPPERS)
    assert {name for each in recipes for name in each.configs} == set(zoo.CONFIGS)
    assert {name for each in recipes for name in each.extras} == set(zoo.EXTRAS)
    assert {each.optimizer for each in recipes} == set(zoo.OPTIMIZERS)
    assert {each.scheduler for each in recipes} == set(zoo.SCHEDULERS)


def test_resume(case):
    job = case.fresh()
    with chunkpoint.open(case.store) as run:
        assert run.resume(job.state).step == SAVED_STEP
    case.check(job)


def test_resume_on_the_meta_device(case):
    job = case.fresh(on_meta=True)
    with case.opened() as run:
        run.resume(job.state)
    case.check(job)


def test_load_into(case):
    job = case.fresh()
    with case.opened() as run:
        assert run.load(into=job.state) == ([], [])
    case.check(job)


def test_load_into_a_job_that_has_trained(case):
    job, control = (case.fresh() for _ in range(2))
    for each in (job, control):
        each.step(7)
    if "bitsandbytes int8" in case.recipe.modules:  # which takes no state dict once it has run
        job, control = case.fresh(), case.fresh()
    control.load_state_dicts(case.saved(), casts=False)
    with case.opened() as run:
        run.load(into=job.state)
    assert_same(job.future(), control.future(), f"in {case.recipe}")


def test_load_and_load_state_dict(case):
    with case.opened() as run:
        case.check(take_whole(case.fresh(), run.load()))


def test_state_dicts_saved_and_loaded(case, store):
    job = case.fresh()
    with chunkpoint.open(store) as run:
        run.save(SAVED_STEP, case.saver.state_dicts())
        case.check(job.load_state_dicts(run.load()))


def test_export_and_torch_load(case, tmp_path):
    with case.opened() as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.load needs weights_only=False")
        run.export("latest", tmp_path / "out.pt")
    case.check(take_whole(case.fresh(), torch.load(tmp_path / "out.pt", weights_only=False)))


def test_export_by_a_command_that_lacks_the_classes(store, command, tmp_path):
    """All in one checkpoint, since the command takes seconds to start PyTorch."""
    savers = {str(seed): Job(zoo.recipe(seed), 0).trained() for seed in SEEDS[: zoo.COVERING]}
    with chunkpoint.open(store) as run:
        run.save(SAVED_STEP, {seed: job.state for seed, job in savers.items()})
    command("export", store, "default", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt", weights_only=False)
    for seed, saver in savers.items():
        torch.save(saver.state_dicts(), tmp_path / "own.pt")
        own = torch.load(tmp_path / "own.pt", weights_only=False)
        expected = Job(saver.recipe, 1).load_state_dicts(own).future()
        found = take_whole(Job(saver.recipe, 1), exported[seed]).future()
        assert_same(found, expected, f"in {saver.recipe}")


def test_torch_save_and_load_without_a_store(case):
    case.check(case.fresh().load_state_dicts(chunkpoint.load(case.file, allow_pickle=True)))


def stateful_parts(job):
    """A file has only the state of a generator, which nothing marks as such."""
    return {name: each for name, each in job.state.items() if not name.endswith("_rng")}


def with_the_rest(job, state, saved):
    job.state.update(state)
    return job.load_state_dicts({name: saved[name] for name in saved.keys() - state.keys()})


def test_torch_save_and_load_into(case):
    job = case.fresh()
    state = stateful_parts(job)
    chunkpoint.load(case.file, state, only=[*state], allow_pickle=True)
    case.check(with_the_rest(job, state, case.saved()))


def test_torch_save_import_and_resume(case, store):
    job = case.fresh()
    state = stateful_parts(job)
    chunkpoint.import_checkpoint(store, case.file, run="default", step=1, allow_pickle=True)
    with chunkpoint.open(store) as run:
        run.load(into=state, only=[*state])
        case.check(with_the_rest(job, state, run.load()))


def for_dcp(job):
    """Keyed as torch.distributed.checkpoint.state_dict does it. Returns a way back, too."""
    state = job.state_dicts()
    state.pop("loader", None)  # it is by rank in an export
    state["model"] = zoo.without_wrappers(state["model"], job.model)
    parameters = dict(job.model.named_parameters())
    names = {
        id(parameter): name.replace("_checkpoint_wrapped_module.", "")
        for name, parameter in zoo.without_wrappers(parameters, job.model).items()
    }
    for index, optimizer in enumerate(job.optimizers):
        own = [names[id(each)] for group in optimizer.param_groups for each in group["params"]]
        packed = state[f"optim{index}"]
        packed["state"] = {own[at]: each for at, each in packed["state"].items()}
        for group in packed["param_groups"]:
            group["params"] = [own[at] for at in group["params"]]
    return state


def future_from_dcp(case, reader):
    """DCP fills what a job has, so this one first trains until it has as much."""
    job = case.fresh().trained()
    state = for_dcp(job)
    dcp.load(state, storage_reader=reader, no_dist=True)
    state["model"] = zoo.with_wrappers(state["model"], job.model)
    return job.load_state_dicts(state).future()


@pytest.fixture(scope="module")
def through_dcp(case, tmp_path_factory):
    """What comes of DCP's own files, or None if they cannot hold the job."""
    folder = tmp_path_factory.mktemp("dcp")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save(for_dcp(case.saver), checkpoint_id=folder, no_dist=True)
            return future_from_dcp(case, dcp.FileSystemReader(folder))
    except (Exception, dcp.CheckpointException) as cause:
        print("DCP's own files fail:", cause)
        return None


def test_dcp_writer_and_reader(case, through_dcp, store):
    if through_dcp is not None:
        writer = chunkpoint.dcp.Writer(store, step=SAVED_STEP, allow_pickle=False)
        dcp.save(for_dcp(case.saver), storage_writer=writer, no_dist=True)
        found = future_from_dcp(case, chunkpoint.dcp.Reader(store))
        chunkpoint.dcp.close()
        assert_same(found, through_dcp, f"from DCP's files in {case.recipe}")


def test_export_to_dcp(case, through_dcp, tmp_path):
    if through_dcp is not None:
        with case.opened() as run:
            run.export("latest", tmp_path / "out", format="dcp")
        found = future_from_dcp(case, dcp.FileSystemReader(tmp_path / "out"))
        assert_same(found, through_dcp, f"from DCP's files in {case.recipe}")


def test_trainer_plug_in(case, tmp_path):
    zoo_trainers.check_trainer(case.recipe, tmp_path)


def test_lightning_plug_in(case, tmp_path):
    zoo_trainers.check_lightning(case.recipe, tmp_path)
