"""What `minimize` promises of a run and its result."""

import functools
import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adaspider_jax as asj
from adaspider_jax import _chunks
from adaspider_jax._compat import enable_x64
from tests.compilations import compilations
from tests.problems import classification, logistic

X, Y = DATA = classification()
START = np.zeros(5, np.float32)
both = pytest.mark.parametrize("optimizer", [None, asj.adaspider()], ids=["default", "ada"])
fit = functools.partial(asj.minimize, logistic, START, DATA, rtol=1e-4)


@jax.jit
def truth(w):
    value, grad = jax.value_and_grad(
        lambda w: jax.vmap(logistic, (None, 0))(w, DATA).mean()
    )(w)
    return jnp.stack([value, jnp.linalg.norm(grad)])


def assert_true_figures(result):
    figures = (result.loss, result.grad_norm)
    np.testing.assert_allclose(figures, truth(result.params), rtol=1e-5, atol=1e-7)


@both
@pytest.mark.parametrize(("rtol", "atol"), [(1e-4, None), (None, 1e-3), (1e-2, 3e-3)])
def test_a_run_ends_at_the_first_check_within_the_tolerance(optimizer, rtol, atol):
    result = fit(optimizer=optimizer, rtol=rtol, atol=atol)
    norms = result.history.grad_norm
    assert result.converged
    assert result.status is asj.Status.CONVERGED
    assert norms[-1] == result.grad_norm <= (atol or 0) + (rtol or 0) * norms[0]
    assert norms[:-1].min() > (atol or 0) + (rtol or 0) * norms[0]
    assert_true_figures(result)


@both
def test_the_callback_and_the_history_see_every_check_from_the_start(optimizer):
    seen = []
    result = fit(optimizer=optimizer, callback=lambda *pair: seen.append(pair))
    records, points = zip(*seen, strict=True)
    history = result.history
    for field in ("passes", "seconds", "loss", "grad_norm"):
        assert getattr(history, field).tolist() == [getattr(r, field) for r in records]
    np.testing.assert_array_equal(points[0], START)
    np.testing.assert_array_equal(points[-1], result.params)
    np.testing.assert_allclose(history.loss, [truth(w)[0] for w in points], rtol=1e-5)
    assert (history.passes[0], history.passes[-1]) == (1, result.passes)
    assert (np.diff(history.seconds) > 0).all()


def test_a_callback_that_stops_gets_that_very_point_and_no_warning():
    seen = []

    def stop(record, w):
        seen.append(w)
        return record.passes > 1

    result = fit(optimizer=optax.sgd(15.0), callback=stop)
    assert result.status is asj.Status.STOPPED
    assert result.loss > result.history.loss[0]
    np.testing.assert_array_equal(result.params, seen[-1])
    assert_true_figures(result)


ROWS_SEEN = []


def counted(w, example):
    jax.debug.callback(ROWS_SEEN.append, example[1] + w[0])
    return logistic(w, example)


@pytest.mark.parametrize(
    ("optimizer", "per_epoch"),
    [(asj.adaspider(), 2.9), (optax.adam(0.01), 2)],
    ids=["ada", "adam"],
)
def test_an_epoch_costs_the_passes_that_are_reported(optimizer, per_epoch):
    """AdaSpider: one full gradient, one mini-batch gradient, and nine differences."""
    ROWS_SEEN.clear()
    data, stop = (X[:100], Y[:100]), lambda record, _: record.passes > 3
    result = asj.minimize(counted, START, data, optimizer=optimizer, rtol=0, callback=stop)
    jax.effects_barrier()
    np.testing.assert_allclose(np.diff(result.history.passes), per_epoch)
    assert len(ROWS_SEEN) == round(100 * result.passes)


@both
@pytest.mark.parametrize("budget", [1, 2, 4.5])
def test_a_spent_budget_warns_and_gives_the_best_point(optimizer, budget):
    with pytest.warns(asj.ConvergenceWarning, match="max_passes") as caught:
        result = fit(optimizer=optimizer, rtol=0, max_passes=budget)
    assert caught[0].filename == __file__
    assert (result.status, result.converged) == (asj.Status.MAX_PASSES, False)
    assert result.passes <= budget
    assert result.loss == result.history.loss.min()
    assert_true_figures(result)


def test_the_best_point_need_not_be_the_last():
    with pytest.warns(asj.ConvergenceWarning):
        result = fit(optimizer=optax.sgd(15.0), max_passes=7)
    np.testing.assert_array_equal(result.params, START)
    assert truth(result.last_params)[0] == pytest.approx(result.history.loss[-1], rel=1e-5)


@pytest.mark.parametrize("optimizer", [None, asj.adaspider(), optax.sgd(0.1)])
def test_a_run_that_meets_nan_warns_and_gives_a_finite_point(optimizer):
    def cliff(x, a):
        return a * (jnp.sqrt(10 - x) - x)  # It falls all the way to where it ends.

    with pytest.warns(asj.ConvergenceWarning):
        result = asj.minimize(cliff, 0.0, np.ones(9), optimizer=optimizer, rtol=1e-4)
    assert not result.converged
    if optimizer is not None:  # The default steps back from NaN, and may stall instead.
        assert result.status is asj.Status.NON_FINITE
        assert "NaN" in result.message
    assert result.loss == np.nanmin(result.history.loss) < result.history.loss[0]
    assert result.loss == pytest.approx(float(cliff(result.params, 1)), rel=1e-6)


def test_adam_runs_beside_our_methods():
    result = fit(optimizer=optax.adam(lambda step: 0.1 / (1 + step / 15)), rtol=0.03)
    assert result.converged
    assert_true_figures(result)


def test_weight_decay_in_a_chain_gets_a_message_that_points_to_the_loss():
    decayed = optax.chain(asj.estimate_by_spider(), optax.adamw(0.05, weight_decay=5.0))
    with pytest.warns(asj.ConvergenceWarning, match="penalties in the loss.*trainable="):
        fit(optimizer=decayed, max_passes=30)


@pytest.mark.parametrize(
    "optimizer", [asj.autospider(), asj.adaspider()], ids=["auto", "ada"]
)
def test_the_same_seed_gives_the_same_bits_however_the_work_is_cut(optimizer, monkeypatch):
    data = classification(3000)
    run = functools.partial(
        asj.minimize, logistic, START, data, optimizer=optimizer, rtol=1e-4
    )
    first, other = run(seed=3), run(seed=4)
    assert (first.params != other.params).any()
    for seconds, seed in [(0, 3), (1e-4, jax.random.key(3)), (1e6, jax.random.PRNGKey(3))]:
        monkeypatch.setattr(_chunks, "CALL_SECONDS", seconds)
        again = run(seed=seed)
        np.testing.assert_array_equal(again.params, first.params)
        np.testing.assert_array_equal(again.history.loss, first.history.loss)
        np.testing.assert_array_equal(again.history.passes, first.history.passes)


@both
@pytest.mark.parametrize("batch_size", [1, 10**6])
def test_any_batch_size_works(optimizer, batch_size):
    result = fit(optimizer=optimizer, batch_size=batch_size)
    np.testing.assert_allclose(result.params, fit().params, atol=1e-3)


@both
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("bfloat16", 0.05), ("float32", 1e-5), ("float64", 1e-11)]
)
@pytest.mark.slow
def test_nested_parameters_keep_their_structure_and_type(optimizer, dtype, rtol):
    def loss(params, example):
        w, (b, empty) = params["w"], params["rest"][:2]
        return logistic(w, example, 0.5) + (b - 1) ** 2 + empty.sum()

    with enable_x64(dtype == "float64"):
        zeros = functools.partial(jnp.zeros, dtype=dtype)
        start = {"w": zeros(5), "rest": (zeros(()), zeros((0, 3)), None, {})}
        result = asj.minimize(loss, start, DATA, optimizer=optimizer, rtol=rtol)
        assert jax.tree.map(jax.typeof, result.params) == jax.tree.map(jax.typeof, start)
    assert result.converged
    assert float(result.params["rest"][0]) == pytest.approx(1, abs=2 * rtol)


@both
def test_the_users_arrays_are_neither_donated_nor_changed(optimizer):
    start, data = jnp.asarray(START), jax.tree.map(jnp.asarray, DATA)
    asj.minimize(logistic, start, data, optimizer=optimizer, rtol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, (start, data), (START, classification()))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("progress", "stream", "shown"),
    [
        (None, Terminal, True),
        (None, io.StringIO, False),
        (True, io.StringIO, True),
        (False, Terminal, False),
    ],
)
def test_the_bar_shows_where_someone_looks(monkeypatch, capsys, progress, stream, shown):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys, "stderr", stream())
    result = fit(progress=progress)
    text = sys.stderr.getvalue()
    assert not capsys.readouterr().out
    if shown:
        assert f"{result.passes:.1f} passes" in text
        assert f"loss {result.loss:.6g}" in text
    else:
        assert not text


def for_a_batch(w, batch):
    x, y = batch
    return jax.nn.softplus(-y[..., None] * (x @ w))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": for_a_batch}, r"scalar, but returned shape \(1,\).*batched=True"),
        ({"loss": lambda w, e: (w.sum(), w)}, "scalar.*has_aux=True"),
        ({"loss": lambda w, e: None}, "returned NoneType"),
        ({"loss": lambda w, e: w[0] > 0}, "smooth loss"),
        ({"loss": 0.5}, "loss must be a function"),
        ({"has_aux": True}, "must return a pair"),
        ({"params": np.zeros(5, int)}, r"dtype int32.*astype\(float\)"),
        ({"params": {"w": START, "b": 0}}, r"params\['b'\].*write 0.0 for 0"),
        ({"params": START + 0j}, "complex64.*real and imaginary"),
        ({"params": START + np.nan}, "params holds NaN.*finite"),
        ({"params": None}, "nothing to train"),
        ({"args": 0.1}, r"args=\(value,\)"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 200**0.5}, r"batch_size must be an integer.*int\(\)"),
        ({"rtol": -1e-3}, "rtol must be finite and zero or positive"),
        ({"atol": np.nan}, "atol must be finite"),
        ({"max_passes": -1}, "max_passes must be"),
        ({"callback": True}, "callback must be a function"),
        ({"optimizer": asj.adaspider}, "Call the factory"),
        ({"optimizer": "adam"}, "must be an Optax transformation"),
        ({"optimizer": optax.lbfgs()}, "line search.*whole objective"),
        ({"optimizer": optax.chain(optax.clip(1), asj.adaspider())}, "after the estimator"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(change, message):
    call = {"loss": logistic, "params": START, "data": DATA} | change
    with compilations() as compiled, pytest.raises((TypeError, ValueError), match=message):
        asj.minimize(**call)
    assert not compiled


@pytest.mark.parametrize(
    "loss",
    [lambda x, a: jnp.log(x - a), lambda x, a: a / x, lambda x, a: jnp.sqrt(a * x)],
    ids=["NaN", "infinity", "only the gradient"],
)
def test_a_start_that_is_not_finite_is_refused(loss):
    with pytest.raises(ValueError, match=r"starting params.*Start elsewhere"):
        asj.minimize(loss, 0.0, np.ones(9))


@pytest.mark.parametrize(
    "loss", [lambda w, batch: jnp.mean(batch[0][:, 0] * w[0]), lambda w, x, y: x @ w - y]
)
def test_an_error_inside_the_loss_says_how_it_was_called(loss):
    with pytest.raises((TypeError, IndexError), match=r"\(5,\).*batched=True"):
        asj.minimize(loss, START, DATA)


def test_minimize_under_jit_points_to_solve():
    with pytest.raises(TypeError, match=r"asj\.solve"):
        jax.jit(lambda w: asj.minimize(logistic, w, DATA).params)(START)


@pytest.mark.parametrize("progress", [None, True])
def test_the_bar_is_left_out_where_there_is_no_stderr(monkeypatch, progress):
    monkeypatch.setattr(sys, "stderr", None)
    assert asj.minimize(
        logistic, np.zeros(5), classification(), progress=progress
    ).converged
