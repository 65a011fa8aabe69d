import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.problem.coupling import require_separate_rows
from tests.compilations import compilations
from tests.problems import classification, logistic

X, Y = DATA = classification()
ZERO = np.zeros(5, np.float32)


def rows(w, batch):
    x, y = batch
    return jax.nn.softplus(-y * (x @ w))


def mean(w, batch, strength=0.1):
    return rows(w, batch).mean() + strength / 2 * jnp.sum(w**2)


def normalised(w, batch, eps=1e-5):
    x, y = batch
    score = x @ w
    return jax.nn.softplus(-y * (score - score.mean()) / jnp.sqrt(score.var() + eps)).mean()


def probe(loss, params=ZERO, data=DATA, **options):
    problem = asj.FiniteSum(loss, data, batched=True, **options)
    require_separate_rows(problem.loss, problem.source, params)


def test_a_batch_loss_has_the_optimum_of_the_loss_for_one_row():
    fit = functools.partial(asj.minimize, optimizer=asj.adaspider(), rtol=1e-5)
    found = fit(mean, ZERO, DATA, args=(0.1,), batched=True)
    np.testing.assert_allclose(found.params, fit(logistic, ZERO, DATA).params, atol=1e-4)
    with compilations() as compiled:
        fit(mean, ZERO, DATA, args=(0.2,), batched=True)
    assert not compiled


COUPLED = {
    "normalised": normalised,
    "NaN for one row": lambda w, b: normalised(w, b, 0.0),
    "beside a constant": lambda w, b: normalised(w, b) + 1e6,
    "beside a penalty": lambda w, b: normalised(w, b) + 100 * jnp.sum((w - 1) ** 2),
    "weak": lambda w, b: mean(w, b) + 0.01 * jnp.var(b[0] @ w),
    "flat at zero": lambda w, b: mean(w, b) + jnp.mean(b[0] @ w) ** 4,
    "root mean square": lambda w, b: jnp.sqrt(jnp.mean((b[0] @ w - b[1]) ** 2)),
    "broadcast": lambda w, b: jnp.mean((b[0] @ w[:, None] - b[1]) ** 2),
    "divided by a count": lambda w, b: jnp.average(rows(w, b), weights=2 + b[1]),
}


@pytest.mark.parametrize("name", COUPLED)
@pytest.mark.slow
def test_coupled_rows_are_refused_from_a_start_at_zero(name):
    with pytest.raises(ValueError, match=r"couples the rows.*layer normalisation"):
        asj.minimize(COUPLED[name], ZERO, DATA, batched=True)


@pytest.mark.parametrize("unit", [1e-4, 1e6])
def test_coupling_shows_in_any_units(unit):
    with pytest.raises(ValueError, match="couples the rows"):
        probe(normalised, data=(X * np.float32(unit), Y))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_batch_normalisation_is_refused_only_in_training(dtype):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.Dense(16, dtype=dtype)(x)
            x = nn.BatchNorm(not training, dtype=dtype)(x)
            return nn.Dense(1, dtype=dtype)(nn.relu(x))[:, 0]

    variables = jax.jit(Net().init, static_argnums=2)(jax.random.key(0), X, False)

    def loss(params, batch, training):
        state = {**variables, "params": params}
        score, _ = Net().apply(state, batch[0], training, mutable=["batch_stats"])
        return jax.nn.softplus(-batch[1] * score).mean()

    probe(functools.partial(loss, training=False), variables["params"])
    with pytest.raises(ValueError, match="couples the rows"):
        probe(functools.partial(loss, training=True), variables["params"])


@pytest.mark.parametrize("penalty", [0, 10])
def test_a_sum_is_told_to_be_a_mean(penalty):
    def total(w, batch, penalty):
        return rows(w, batch).sum() + penalty * jnp.sum(w**2)

    with pytest.raises(ValueError, match=r"Use \.mean\(\) in place of \.sum\(\)"):
        asj.minimize(total, ZERO, DATA, args=(float(penalty),), batched=True)


def test_honest_losses_pass_despite_rounding():
    def squares(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    def poisson(w, batch):
        return jnp.mean(jnp.exp(batch[0] @ w) - batch[1] * (batch[0] @ w))

    random = np.random.default_rng(0)
    for offset in (0, 1e3, 1e6):
        for unit in (1e-8, 1, 1e8):
            x, w = unit * (random.normal(size=(20, 300)) + offset), random.normal(size=300)
            w = np.float32(w - w.mean())
            for start in (w, 0 * w):  # The first fits exactly, so all else is rounding.
                probe(squares, start, (x, x @ w))
                probe(poisson, start, (x, x @ w))
                probe(squares, start, (x[[0] * 20], np.ones(20)))


@pytest.mark.parametrize(
    "loss",
    [
        rows,
        lambda w, b: rows(w, b).sum() / len(b[1]) + 1e6,
        lambda w, b: jnp.abs(b[0] @ w - b[1]).mean() + jnp.log(w).sum(),
        lambda w, b: mean(*jax.tree.map(lambda x: x.astype(jnp.float16), (w, b))),
    ],
    ids=["one number a row", "a constant", "a kink and a domain", "float16"],
)
def test_honest_losses_pass_in_other_forms(loss):
    probe(loss)


def test_keys_flags_and_dropped_rows_reach_the_probe_as_they_reach_the_loss():
    def loss(w, batch):
        x, y, hidden, keys = batch
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, (5,)))(keys)
        return jnp.where(~hidden, rows(w, (x * kept, -y)), 0).mean()

    x, counted = X.copy(), np.arange(200) % 5 == 0
    x[~counted] = np.nan
    keys = jax.random.split(jax.random.key(0), 200)
    probe(loss, data=(x, np.uint8(Y > 0), X[:, 0] > 1, keys), weights=counted)
    with pytest.raises(ValueError, match="couples the rows"):
        probe(normalised, data=(x, Y), weights=counted)


def test_rows_in_a_file_or_on_a_mesh_are_probed(tmp_path):
    np.save(tmp_path / "x.npy", X)
    stored = np.load(tmp_path / "x.npy", mmap_mode="r")
    for x, mesh in [(stored, None), (X, jax.make_mesh((1,), ("rows",)))]:
        with pytest.raises(ValueError, match="couples the rows"):
            asj.minimize(normalised, ZERO, (x, Y), batched=True, mesh=mesh)


def epoch(problem, w):
    return asj.run_epoch(asj.adaspider(), problem, w, asj.adaspider().init(w), 0)


@pytest.mark.parametrize(
    "use",
    [
        asj.FiniteSum.value,
        lambda problem, w: problem.oracle(w, np.arange(4)),
        jax.jit(asj.FiniteSum.grad),
        jax.jit(epoch),
    ],
    ids=["value", "oracle", "grad under jit", "run_epoch under jit"],
)
def test_the_lower_levels_probe_too(use):
    with pytest.raises(ValueError, match="couples the rows"):
        use(asj.FiniteSum(normalised, DATA, batched=True), ZERO)


def test_traced_values_are_left_alone_and_new_data_compiles_nothing():
    def closing_over(strength):
        problem = asj.FiniteSum(lambda w, b: mean(w, b, strength), DATA, batched=True)
        return problem.value(ZERO + 1)

    value = jax.jit(asj.FiniteSum.value)
    expected = value(asj.FiniteSum(mean, DATA, batched=True), ZERO + 1)
    assert jax.jit(closing_over)(0.1) == pytest.approx(float(expected), rel=1e-6)
    with compilations() as compiled:
        value(asj.FiniteSum(mean, (-X, Y), batched=True), ZERO)
    assert not compiled
