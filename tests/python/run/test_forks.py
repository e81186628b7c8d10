"""Forks: where one starts when its job is run again, and whose optimizer settings it trains
with."""

import warnings

import chunkpoint
import pytest
import torch
from chunkpoint import CorruptError, MismatchError
from states import assert_same_optimizer, assert_same_weights, damage, mlp, train
from torch.optim import lr_scheduler as schedulers


@pytest.fixture
def fork(store):
    with chunkpoint.open(store, "fork") as run:
        yield run


def test_a_fork_that_is_run_again_goes_on_from_its_own_latest(run, store):
    run.save(100, {"w": torch.zeros(2)}).wait()

    def job(last, **how):
        state = {"w": torch.ones(2)}
        with chunkpoint.open(store, "fork") as fork:
            resumed = fork.resume(state, **how)
            for step in range(resumed.step + 50, last + 1, 50):
                state["w"] += 1
                fork.save(step, state)
        return resumed.run, resumed.step, state["w"].tolist()

    assert job(200, start_from="run@100") == ("run", 100, [2, 2])
    with pytest.raises(chunkpoint.ExistsError, match="start_from"):
        job(300, ref="run@100")
    assert job(300, start_from="run", mode="must") == ("fork", 200, [4, 4])
    assert job(300, start_from="gone@1") == ("fork", 300, [4, 4])
    with pytest.raises(chunkpoint.ExistsError, match="cannot start fresh"):
        job(300, start_from="run@100", mode="fresh")
    with pytest.raises(
        chunkpoint.InvalidError, match="start_from is for a resume from the run's own"
    ):
        job(300, start_from="run@100", ref=200)


def test_a_fork_never_starts_afresh_or_over_in_silence(store):
    values = torch.rand(100)
    for name, step in (("run", 1), ("fork", 2)):
        with chunkpoint.open(store, name, compress=False) as run:
            if name == "fork":
                for absent in ("run@7", "nowhere"):
                    with pytest.raises(chunkpoint.NotFoundError):
                        run.resume({"w": torch.zeros(100)}, start_from=absent)
            run.save(step, {"w": values * step})
    for name, damaged, reason in [("fork", 2, "none of them loads"), ("other", 1, '"w"')]:
        damage(store, (values * damaged).numpy())
        with chunkpoint.open(store, name) as run, pytest.raises(CorruptError, match=reason):
            run.resume({"w": torch.zeros(100)}, start_from="run@1")


class ByHand:
    """A schedule that a training loop applies, of which the state knows nothing."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.9


class OnPlateau(schedulers.ReduceLROnPlateau):
    def step(self):
        super().step(1.0)


SCHEDULES = {
    "constant": None,
    "by hand": ByHand,
    "steps": lambda o: schedulers.StepLR(o, 2, 0.5),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: min(step / 5, 1)),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 9, eta_min=1e-4),
    "plateau": lambda o: OnPlateau(o, factor=0.5, patience=0),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [g["lr"] for g in o.param_groups], 12),
    "sequence": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=4), schedulers.ExponentialLR(o, 0.9)], [4]
    ),
}


class Job:
    def __init__(self, schedule, lr=0.1, head=None, **settings):
        self.model = mlp()
        groups = [{"params": self.model[0].parameters()}, {"params": self.model[2].parameters()}]
        groups[1].update(head or {})
        self.optimizer = torch.optim.AdamW(groups, lr, **settings)
        self.steppers = [self.optimizer, *([schedule(self.optimizer)] if schedule else [])]
        self.state = {"model": self.model, "optim": self.optimizer}
        if hasattr(self.steppers[-1], "last_epoch"):
            self.state["schedule"] = self.steppers[-1]

    def train(self, steps=3):
        rates = []
        for _ in range(steps):
            rates += [float(group["lr"]) for group in self.optimizer.param_groups]
            train(self.model, *self.steppers, steps=1)
        return rates


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("has_resumed", [True, False], ids=["resumed first", "only saved"])
@pytest.mark.parametrize("head", [None, {"lr": 0.03, "weight_decay": 0}], ids=["alike", "groups"])
def test_a_fork_is_refused_only_for_what_it_was_built_with(run, fork, schedule, has_resumed, head):
    parent = Job(schedule, head=head)
    if has_resumed:
        run.resume(parent.state)
    parent.train()
    run.save(3, parent.state).wait()

    other = Job(schedule, lr=0.02, head=head, eps=1e-3)
    with pytest.raises(MismatchError, match=r"eps=0\.001 \(saved: 1e-08\).*lr=.*settings="):
        fork.resume(other.state, "run@3")
    assert_same_weights(other.model, mlp())
    same = Job(schedule, head=head)
    fork.resume(same.state, "run@3")
    assert_same_optimizer(same.optimizer, parent.optimizer)
    assert same.train() == parent.train()


def test_the_refusal_names_the_group_that_differs(run, fork):
    run.save(1, Job(None, head={"weight_decay": 0}).state).wait()
    for head in ({"weight_decay": 0.5}, None):
        with pytest.raises(MismatchError, match=r"weight_decay=\S+ \(saved: 0\) in group 1\. "):
            fork.resume(Job(None, head=head).state, start_from="run")


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "by hand"])
@pytest.mark.parametrize("as_rate", [float, torch.tensor], ids=["float", "tensor"])
def test_settings_say_whose_count_and_a_schedule_goes_on_with_them(run, fork, name, as_rate):
    def job(lr, **settings):
        if as_rate is float or name != "one cycle":
            lr = as_rate(lr)
        return Job(SCHEDULES[name], lr, head={"lr": lr * 1}, **settings)

    parent, unbroken = job(0.1), job(0.02, weight_decay=0.3)
    run.resume(parent.state)
    parent.train()
    unbroken.train()
    run.save(3, parent.state).wait()

    saved, mine = job(0.02, weight_decay=0.3), job(0.02, weight_decay=0.3)
    fork.resume(saved.state, "run@3", settings="saved")
    fork.resume(mine.state, "run@3", settings="mine")
    assert_same_weights(mine.model, parent.model)
    assert [group["weight_decay"] for group in mine.optimizer.param_groups] == [0.3, 0.3]
    assert mine.train(6) == pytest.approx(unbroken.train(6), rel=1e-5)
    assert saved.train(6) == parent.train(6)


@pytest.mark.parametrize(("settings", "rate"), [("saved", 0.1), ("mine", 0.02)])
def test_a_forks_checkpoints_remember_the_settings_that_counted(run, store, settings, rate):
    run.save(1, Job(None).state).wait()
    for step in (2, 3):  # the second job resumes its own run, where there is nothing to choose
        with chunkpoint.open(store, "fork") as fork:
            job = Job(None, lr=0.02)
            fork.resume(job.state, start_from="run", settings=settings if step == 2 else None)
            fork.save(step, job.state)
            assert job.optimizer.param_groups[0]["lr"] == rate
    with chunkpoint.open(store, "grandchild") as run:
        assert run.resume(Job(None, lr=rate).state, "fork").step == 3
        with pytest.raises(MismatchError, match=f"saved: {rate}"):
            run.resume(Job(None, lr=0.12 - rate).state, "fork")
        with pytest.raises(chunkpoint.InvalidError, match='"saved" or "mine"'):
            run.resume({}, "fork", settings="theirs")


def cosine(length, floor):
    return lambda o: schedulers.CosineAnnealingLR(o, length, eta_min=floor)


def warm_up(optimizer):
    return schedulers.LinearLR(optimizer, 0.1, total_iters=4)


@pytest.mark.parametrize("lr", [0.1, 0.001])
def test_a_forks_own_schedule_is_a_setting_and_runs_as_if_from_the_start(run, fork, lr):
    parent, unbroken, mine = Job(cosine(3, 0.01)), *(Job(cosine(20, 1e-5), lr) for _ in "ab")
    parent.train()
    unbroken.train()
    run.save(3, parent.state).wait()
    with pytest.raises(MismatchError, match=r"scheduler's T_max=20 \(saved: 3\).*eta_min"):
        fork.resume(mine.state, "run")
    fork.resume(mine.state, "run", settings="mine")
    assert mine.train() == unbroken.train()

    fork.save(6, mine.state)
    fork.resume((again := Job(cosine(20, 1e-5), lr)).state, start_from="run", settings="mine")
    assert again.train() == unbroken.train()


@pytest.mark.parametrize("schedule", [None, cosine(3, 0)], ids=["constant", "finished"])
@pytest.mark.parametrize("where", ["in the state", "outside it"])
@pytest.mark.parametrize("lr", [0.1, 0.001])
def test_a_schedule_that_the_parent_lacks_starts_at_its_beginning(run, fork, schedule, where, lr):
    parent, mine = Job(schedule), Job(warm_up, lr)
    parent.train()
    run.save(3, parent.state).wait()
    if where == "outside it":
        del mine.state["schedule"]
    else:
        with pytest.raises(MismatchError, match=r"the scheduler LinearLR \(saved: "):
            fork.resume(mine.state, "run", optional="schedule")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* lacks schedule")
        fork.resume(mine.state, "run", optional="schedule", settings="mine")
    assert mine.train(6) == Job(warm_up, lr).train(6)


def test_a_plateau_keeps_its_progress_and_takes_the_forks_floor(run, fork):
    parent = Job(lambda o: OnPlateau(o, factor=0.5, patience=0, min_lr=0.01))
    mine = Job(lambda o: OnPlateau(o, factor=0.5, patience=0, min_lr=1e-4), 0.001)
    run.resume(parent.state)
    parent.train()
    run.save(3, parent.state).wait()
    fork.resume(mine.state, "run", settings="mine")
    assert mine.train(4)[::2] == pytest.approx([2.5e-4, 1.25e-4, 1e-4, 1e-4])


def test_groups_that_were_added_later_are_asked_for(run):
    run.save(1, Job(None).state)
    model = mlp()
    with pytest.raises(MismatchError, match="was saved with 2 groups: add the others"):
        run.resume({"model": model, "optim": torch.optim.AdamW(model[0].parameters())})
