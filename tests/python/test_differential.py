"""Random jobs go on, after every route through Chunkpoint, as they do after torch.save.

By default each job is resumed, and takes its turn at the other routes. CHUNKPOINT_TEST_SEEDS=500
sends that many by every route, and 40:41 only the seed 40. A test's name has its seed."""

import functools
import gc
import os

import chunkpoint
import pytest
import torch
import zoo
from zoo_routes import ROUTES, Case, take_whole

ASKED = os.environ.get("CHUNKPOINT_TEST_SEEDS")
SEEDS = range(*map(int, ASKED.split(":"))) if ASKED else range(zoo.COVERING)
TURNS = 5  # which has no factor in common with the numbers of wrappers and of extras
TRIPS = [
    pytest.param(seed, name, id=f"seed={seed}-{name}")
    for seed in SEEDS
    for index, name in enumerate(ROUTES)
    if ASKED or name == "resume" or (seed + index) % TURNS == 0
]

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning"),
]


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    """torchao's optimizers would compile their steps. The trainers collect garbage often, which
    takes most of their time unless what has been imported is frozen."""
    gc.freeze()
    with torch.compiler.set_stance("force_eager"):
        yield functools.lru_cache(zoo.COVERING)(
            lambda seed: Case(seed, tmp_path_factory.mktemp("case"))
        )
    gc.unfreeze()


def test_the_default_seeds_have_every_part():
    recipes = [zoo.recipe(seed) for seed in range(zoo.COVERING)]
    assert {name for each in recipes for name in each.modules} == set(zoo.MODULES)
    assert {name for each in recipes for name in each.wrappers} == set(zoo.WRAPPERS)
    assert {name for each in recipes for name in each.configs} == set(zoo.CONFIGS)
    assert {name for each in recipes for name in each.extras} == set(zoo.EXTRAS)
    assert {each.optimizer for each in recipes} == set(zoo.OPTIMIZERS)
    assert {each.scheduler for each in recipes} == set(zoo.SCHEDULERS)


@pytest.mark.parametrize(("seed", "route"), TRIPS)
def test_a_job_goes_on_as_after_torch_save(case_of, tmp_path, seed, route):
    print(zoo.recipe(seed))
    ROUTES[route](case_of(seed), tmp_path)


def test_the_command_exports_jobs_whose_classes_it_lacks(case_of, store, command, tmp_path):
    """All in one checkpoint, since the command takes seconds to start PyTorch."""
    cases = {str(seed): case_of(seed) for seed in SEEDS[-zoo.COVERING :]}
    with chunkpoint.open(store) as run:
        run.save(1, {seed: case.saver.state for seed, case in cases.items()})
    command("export", store, "default", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt", weights_only=False)
    for seed, case in cases.items():
        print(case.recipe)
        case.check(take_whole(case.fresh(), exported[seed]))
