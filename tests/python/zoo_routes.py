"""The ways through Chunkpoint. Each takes a Case and a folder, and compares with a control."""

import warnings
from functools import cached_property

import chunkpoint
import chunkpoint.dcp
import torch
import torch.distributed.checkpoint as dcp
import zoo
import zoo_trainers
from zoo import SAVED_STEP, Job, assert_same

ROUTES = {}


def route(function):
    ROUTES[function.__name__] = function
    return function


class Case:
    """One job, saved by Chunkpoint and by torch.save, and what comes of the latter."""

    def __init__(self, seed, folder):
        self.recipe, self.folder = zoo.recipe(seed), folder
        self.store, self.file = folder / "store", folder / "job.pt"
        self.saver = Job(self.recipe, 0).trained()
        with chunkpoint.open(self.store) as run:
            run.save(SAVED_STEP, self.saver.state)
        torch.save(self.saver.state_dicts(), self.file)

    def fresh(self, **options):
        return Job(self.recipe, 1, **options)

    def opened(self):
        return chunkpoint.open(self.store, read_only=True)

    def saved(self):
        return torch.load(self.file, weights_only=False)

    @cached_property
    def expected(self):
        return self.fresh().load_state_dicts(self.saved()).future()

    def check(self, job):
        """A route may also spare an optimizer's state the casts that load_state_dict makes."""
        if (found := job.future()) != self.expected:
            assert_same(found, self.fresh().load_state_dicts(self.saved(), casts=False).future())

    @cached_property
    def expected_of_dcp(self):
        """What comes of DCP's own files, or None if they cannot hold the job."""

        def own_files():
            dcp.save(for_dcp(self.saver), checkpoint_id=self.folder / "dcp", no_dist=True)
            return future_from(self, dcp.FileSystemReader(self.folder / "dcp"))

        return unless_refused(own_files)

    def check_dcp(self, future):
        """Where DCP's own files fail, a route may fail too, but must not go wrong."""
        found = future() if self.expected_of_dcp else unless_refused(future)
        if found not in (None, self.expected_of_dcp):  # those files lose a quantized tensor's scale
            assert_same(found, future_from(self, None))


def take_whole(job, saved):
    """Gives it a tree that Chunkpoint made, which has one loader's state for each rank."""
    saved = {**saved, "model": zoo.with_wrappers(saved["model"], job.model)}
    if "loader" in saved:
        (saved["loader"],) = saved["loader"]
    return job.load_state_dicts(saved)


@route
def resume(case, _):
    job = case.fresh()
    with chunkpoint.open(case.store) as run:
        assert run.resume(job.state).step == SAVED_STEP
    case.check(job)


@route
def resume_on_the_meta_device(case, _):
    job = case.fresh(on_meta=True)
    with case.opened() as run:
        run.resume(job.state)
    case.check(job)


@route
def load_into_a_job_that_has_trained(case, _):
    job, control = case.fresh(), case.fresh()
    if "bitsandbytes int8" not in case.recipe.modules:  # which takes no state dict once it has run
        for each in (job, control):
            each.step(7)
    control.load_state_dicts(case.saved(), casts=False)
    with case.opened() as run:
        assert run.load(into=job.state) == ([], [])
    assert_same(job.future(), control.future())


@route
def load_and_load_state_dict(case, _):
    with case.opened() as run:
        case.check(take_whole(case.fresh(), run.load()))


@route
def save_state_dicts_and_load_them(case, folder):
    with chunkpoint.open(folder / "store") as run:
        run.save(SAVED_STEP, case.saver.state_dicts())
        case.check(case.fresh().load_state_dicts(run.load()))
        fill_from(case, lambda state: run.load(into=state, only=[*state]))


@route
def export_and_torch_load(case, folder):
    with case.opened() as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.load needs weights_only=False")
        run.export("latest", folder / "out.pt")
    case.check(take_whole(case.fresh(), torch.load(folder / "out.pt", weights_only=False)))


def fill_from(case, fill):
    """State dicts have only the state of a generator, which nothing marks as such."""
    job, saved = case.fresh(), case.saved()
    state = {name: each for name, each in job.state.items() if not name.endswith("_rng")}
    fill(state)
    job.state.update(state)
    case.check(job.load_state_dicts({name: saved[name] for name in saved.keys() - state.keys()}))


@route
def torch_save_and_load_without_a_store(case, _):
    case.check(case.fresh().load_state_dicts(chunkpoint.load(case.file, allow_pickle=True)))
    fill_from(case, lambda own: chunkpoint.load(case.file, own, only=[*own], allow_pickle=True))


@route
def torch_save_and_import(case, folder):
    chunkpoint.import_checkpoint(case.file, folder / "store", "default", 1, allow_pickle=True)
    with chunkpoint.open(folder / "store") as run:
        case.check(case.fresh().load_state_dicts(run.load()))
        fill_from(case, lambda state: run.load(into=state, only=[*state]))


def for_dcp(job):
    """Keyed as torch.distributed.checkpoint.state_dict does it."""
    state = job.state_dicts()
    state.pop("loader", None)  # an export has it by rank
    for index, name in enumerate(job.recipe.configs):
        # DCP keeps only a mapping's resolved items, and makes text of their keys.
        if "OmegaConf" in name or name in ("enums", "dict subclasses"):
            del state[f"config{index}"]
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


def future_from(case, reader):
    """DCP fills what a job has, so this one first trains until it has as much. Without a reader,
    torch.save does what DCP would."""
    job = Job(case.recipe, 2).trained()
    state = for_dcp(job)
    if reader:
        dcp.load(state, storage_reader=reader, no_dist=True)
    else:
        torch.save(for_dcp(case.saver), case.folder / "named.pt")
        saved = torch.load(case.folder / "named.pt", weights_only=False)
        saved["model"]._metadata = state["model"]._metadata
        state.update(saved)
    state["model"] = zoo.with_wrappers(state["model"], job.model)
    return job.load_state_dicts(state).future()


def unless_refused(function):
    try:
        return function()
    except (Exception, dcp.CheckpointException) as cause:
        print(f"{function.__name__} fails: {str(cause).strip().splitlines()[-1]}")
        return None


@route
def dcp_writer_and_reader(case, folder):
    def through_the_store():
        writer = chunkpoint.dcp.Writer(folder / "store", step=SAVED_STEP)
        try:
            dcp.save(for_dcp(case.saver), storage_writer=writer, no_dist=True)
            return future_from(case, chunkpoint.dcp.Reader(folder / "store"))
        finally:
            chunkpoint.dcp.close()

    case.check_dcp(through_the_store)


@route
def export_to_dcp(case, folder):
    def through_an_export():
        with case.opened() as run:
            run.export("latest", folder / "out", format="dcp", only=[*for_dcp(case.saver)])
        return future_from(case, dcp.FileSystemReader(folder / "out"))

    case.check_dcp(through_an_export)


@route
def trainer_plug_in(case, folder):
    zoo_trainers.check_trainer(case.recipe, folder)


@route
def lightning_plug_in(case, folder):
    zoo_trainers.check_lightning(case.recipe, folder)
