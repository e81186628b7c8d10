"""Training jobs on JAX, each a program of its own, since JAX's threads would not survive a fork.

    python jax_job.py FUNCTION JSON_ARGUMENTS [COORDINATOR PROCESSES INDEX]

prints the function's result as JSON."""

import json
import os
import signal
import sys

import chunkpoint
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TEXTS = (np.arange(24 * 8).reshape(24, 8) ** 2 // 5) % 60


class Language(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(60, 16)(tokens)
        x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x = nn.Dropout(0.2, deterministic=False)(nn.Dense(16, param_dtype=jnp.bfloat16)(x))
        return nn.Dense(60)(x)


class State(train_state.TrainState):
    key: jax.Array


def layout_of(state, shape):
    """Matrices are cut along both axes of the mesh, and the rest is replicated."""
    mesh = Mesh(np.reshape(jax.devices(), shape), ("rows", "columns"))
    specs = {2: PartitionSpec("rows", "columns")}
    return jax.tree.map(lambda x: NamedSharding(mesh, specs.get(x.ndim, PartitionSpec())), state)


def initial(seed):
    model, key = Language(), jax.random.key(seed)
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(1e-2, 0, 12)))
    return lambda: State.create(
        apply_fn=model.apply, params=model.init(key, TEXTS[:4])["params"], tx=optimizer, key=key
    )


def train_step(state):
    key, dropout, order = jax.random.split(state.key, 3)
    batch = jax.random.permutation(order, TEXTS)[:4]

    def loss_of(params):
        logits = state.apply_fn({"params": params}, batch, rngs={"dropout": dropout})
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], batch[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients, key=key), loss


def train(store, mesh, seed=0, dies=False, is_abstract=False, **options):
    """Returns the losses after step 4. A job that dies prints them first."""
    make = initial(seed)
    shapes = jax.eval_shape(make)
    layout = layout_of(shapes, mesh)
    if is_abstract:
        own = jax.tree.map(lambda x, place: x.update(sharding=place), shapes, layout)
    else:
        own = jax.jit(make, out_shardings=layout)()
    state, losses = {"state": own}, []
    step = jax.jit(train_step, out_shardings=(layout, layout.step), donate_argnums=0)
    store = store.format(process=jax.process_index())
    with chunkpoint.open(store, timeout=120, **options) as run:
        assert run.world_size == jax.process_count()
        resumed = run.resume(state)
        placed = jax.tree.map(lambda x: x.sharding, state["state"])
        assert jax.tree.leaves(placed) == jax.tree.leaves(layout)
        for number in range(resumed.step + 1 if resumed else 1, 9):
            state["state"], loss = step(state["state"])
            losses.append(loss.item())
            if number == 4:
                saving = run.save(number, state)
        result = {"losses": losses[-4:], "has_torch": "torch" in sys.modules}
        if dies:
            print(json.dumps({**result, "bytes": saving.wait().total_bytes}), flush=True)
            multihost_utils.sync_global_devices("saved")
            os.kill(os.getpid(), signal.SIGKILL)
    return result


def objects_of_flax(store):
    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(4, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(jnp.eye(4)) - 1).mean())(model)
        optimizer.update(model, gradients)
        return loss.item()

    first, second = build(0), build(1)
    step(*first)
    with chunkpoint.open(store) as run:
        run.save(1, {"model": first[0], "optim": first[1]})
        run.resume({"model": second[0], "optim": second[1]})
    return [[step(*each) for _ in range(3)] for each in (first, second)]


def kinds_of_array(store):
    def state(start):
        return {
            "halves": [jnp.arange(start, start + 6, dtype=jnp.bfloat16).reshape(2, 3)],
            "empty": jnp.zeros((0, 3)),
            "weak": jnp.asarray(float(start)),
            "keys": jax.random.split(jax.random.key(start, impl="rbg"), 3),
            "old key": jax.random.PRNGKey(start),
        }

    with chunkpoint.open(store) as run:
        run.save(1, {**state(1), "count": 5, "step": jnp.int32(6)})
        run.resume(own := {**state(9), "count": jnp.int32(0), "step": 0})
        assert (own.pop("count").item(), int(own.pop("step"))) == (5, 6)
        for loaded, saved in zip(jax.tree.leaves(own), jax.tree.leaves(state(1)), strict=True):
            assert jax.typeof(loaded) == jax.typeof(saved) and not loaded.committed
            assert (loaded == saved).all()
        assert run.load()["halves"][0].tolist() == [[1, 2, 3], [4, 5, 6]]
        with pytest.raises(chunkpoint.MismatchError, match=r"shape \[2, 3\], not \[3, 2\]"):
            run.resume({"halves": [jnp.zeros((3, 2))]})
        with pytest.raises(chunkpoint.InvalidError, match=r"State cannot be changed.*in a dict"):
            run.resume(initial(0)())
        with pytest.raises(chunkpoint.InvalidError, match="ShapeDtypeStruct has no values"):
            run.save(2, jax.eval_shape(lambda: state(1)))
    wide = 5_000_000_000
    counts = {"wide": np.array(wide), "part": jnp.float32(0.75), "int": wide, "float": 0.75}
    for name, count in counts.items():
        with chunkpoint.open(store, name) as run:
            run.save(1, {"count": count, "counts": np.array([1, count])})
            for own in ({"count": jnp.array(0)}, {"counts": jnp.zeros(2, int)}):
                with pytest.raises(chunkpoint.MismatchError, match=f"{count}, which int32 cannot"):
                    run.load(into=own, strict=False)
    return True


def shared_pytrees(store):
    """A state's weights are also its average, a reference model's, and another load's template."""

    def weights(value):
        return {"layer": {"w": jnp.full(2, value), "host": np.full(2, value)}}

    def state(params, average):
        return State(step=0, apply_fn=None, params=params, tx=None, opt_state=None, key=average)

    def values(*trees):
        return [{float(leaf[0]) for leaf in jax.tree.leaves(tree)} for tree in trees]

    reference = weights(0.0)
    template = state(reference, reference)
    with chunkpoint.open(store) as run:
        for step in (1, 2):
            run.save(step, {"state": state(weights(1.0 * step), weights(0.5 * step))})
        run.load(1, into=(first := {"state": template}))
        run.load(2, into=(second := {"state": template}))
        assert values(first["state"].params, first["state"].key) == [{1}, {0.5}]
        assert values(second["state"].params, reference) == [{2}, {0}]

        run.save(3, {"params": {"w": jnp.ones(2)}, "average": {"w": jnp.full(2, 0.5)}})
        run.resume(own := {"params": (both := {"w": jnp.zeros(2)}), "average": both})
        assert values(own["params"], own["average"]) == [{1}, {0.5}]
    return True


def other_optimizers(store):
    params = {"w": jnp.ones(2)}
    pairs = [(optax.sgd(1, 0.9), optax.adagrad(1)), (optax.adam(1), optax.sgd(1))]
    with chunkpoint.open(store) as run:
        for step, (saved, other) in enumerate(pairs):
            run.save(step, {"opt": saved.init(params)})
            with pytest.raises(chunkpoint.Error, match=r"sum_of_squares|'mu'"):
                run.resume({"opt": other.init(params)})
        return list(run.load()["opt"][0])


def unlike_replicas(store):
    with chunkpoint.open(store, timeout=120) as run:
        own = {"key": jax.random.key(jax.process_index())}
        with pytest.raises(chunkpoint.InvalidError, match="key"):
            run.save(1, own).wait()
        run.save(1, chunkpoint.PerRank(own))
        run.resume(chunkpoint.PerRank(loaded := {"key": jax.random.key(7)}))
    return bool(loaded["key"] == own["key"])


if __name__ == "__main__":
    function, arguments, *cluster = sys.argv[1:]
    if cluster:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        place = {"coordinator_bind_address": cluster[0], "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(cluster[0], int(cluster[1]), int(cluster[2]), **place)
    print(json.dumps(globals()[function](**json.loads(arguments))))
