"""Another run's checkpoint, or a damaged one, is neither resumed nor touched."""

import contextlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adaspider_jax as asj
from adaspider_jax.runtime.checkpoints import identity, store
from adaspider_jax.runtime.checkpoints.store import CheckpointError, Store
from tests.problems import logistic
from tests.runtime.checkpoints.runs import WEIGHTS, X, Y, fit


def at_once(record, _):
    return True


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def refused(folder, reason):
    before = files(folder)
    with pytest.raises(CheckpointError, match=reason):
        yield
    assert files(folder) == before


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    fit(checkpoint_dir=folder, callback=lambda record, _: record.passes > 2)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def upgrade(monkeypatch):
    """Calling it makes all later calls seem to come from another release."""
    return lambda: monkeypatch.setattr(identity, "software", lambda: ["another release"])


def with_one_entry(array, value):
    array = array.copy()
    array.flat[123] = value
    return array


def rarely_different(w, example, strength):
    """Differs in one row that counts, which is not among those tested."""
    row = np.flatnonzero((WEIGHTS > 0) & (np.arange(200) > 194))[0]
    return logistic(w, example, strength) + jnp.all(example[0] == X[row])


CHANGES = {
    "one number": ("other data", {"data": (with_one_entry(X, 0.5), Y)}),
    "one weight": ("other weights", {"weights": with_one_entry(WEIGHTS, 9)}),
    "no weights": ("other weights", {"weights": None}),
    "args": ("other args", {"args": (0.100001,)}),
    "shape": ("shape", {"params": np.zeros(4, np.float32), "data": (X[:, :4], Y)}),
    "start": ("another start", {"params": np.ones(5, np.float32)}),
    "no prox": ("another prox", {"prox": None}),
    "strength": ("another prox", {"prox": asj.prox.l1(0.021)}),
    "optimizer": ("another optimizer", {"optimizer": asj.adaspider()}),
    "batch size": ("another batch size", {"batch_size": 7}),
    "seed": ("another seed", {"seed": 1}),
    "tiny penalty": ("another loss", {"loss": lambda w, e, s: logistic(w, e, s * 1.001)}),
    "one row's loss": ("another loss", {"loss": rarely_different}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_call_is_refused_even_by_another_release(change, saved, upgrade):
    upgrade()
    reason, options = CHANGES[change]
    with refused(saved, reason):
        fit(checkpoint_dir=saved, **options)


def test_a_constant_that_no_test_point_shows_is_caught_by_the_same_release(tmp_path):
    def capped_at(cap):
        return lambda w, example, s: jnp.minimum(logistic(w, example, s), cap)

    fit(loss=capped_at(1e20), checkpoint_dir=tmp_path, callback=at_once)
    with refused(tmp_path, "another loss"):
        fit(loss=capped_at(1e21), checkpoint_dir=tmp_path)


def scheduled(boundary=5000, clip=50.0):
    schedule = optax.piecewise_constant_schedule(0.1, {boundary: 0.5})
    return optax.chain(
        asj.estimate_by_spider(), optax.clip_by_global_norm(clip), optax.sgd(schedule)
    )


def test_an_optimizer_that_differs_only_later_is_refused(tmp_path, upgrade):
    options = {"checkpoint_dir": tmp_path, "callback": at_once, "prox": None}
    fit(optimizer=scheduled(), **options)
    with refused(tmp_path, "another optimizer"):
        fit(optimizer=scheduled(boundary=5001), **options)
    upgrade()
    for other in (scheduled(boundary=6000), scheduled(clip=60.0)):
        with refused(tmp_path, "another optimizer"):
            fit(optimizer=other, **options)
    assert fit(optimizer=scheduled(), **options).passes == 1


def test_the_same_call_in_other_words_resumes(saved, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(np.float64))

    def chatty(w, example, strength):
        jax.debug.callback(lambda: None)
        return logistic(w, example, strength)

    data = (np.load(tmp_path / "x.npy", mmap_mode="r"), Y.tolist())
    result = fit(
        loss=chatty,
        data=data,
        weights=WEIGHTS.astype(float),
        seed=jax.random.key(0),
        checkpoint_dir=str(saved),
        callback=at_once,
    )
    assert result.passes > 2


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[content.index(b'"notes"') + 3] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_byte, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_damage_to_any_file_is_refused_or_harmless(damage, original, tmp_path):
    intact, refusals = Store(original).read(), 0
    newest = max(original.iterdir())
    for number, path in enumerate(files(newest)):
        folder = shutil.copytree(original, tmp_path / str(number))
        damage(folder / path.relative_to(original))
        before = files(folder)
        try:
            jax.tree.map(np.testing.assert_array_equal, Store(folder).read(), intact)
        except CheckpointError:
            refusals += 1
        assert files(folder) == before
    assert refusals == 1


def test_the_one_before_a_damaged_checkpoint_can_be_resumed(saved):
    newest = max(saved.iterdir())
    flip_a_byte(max(files(newest), key=lambda path: path.stat().st_size))
    with refused(saved, "damaged.*the one before"):
        fit(checkpoint_dir=saved)
    newest.rename(saved / "damaged")
    np.testing.assert_array_equal(fit(checkpoint_dir=saved).params, fit().params)


def test_data_that_differs_only_beyond_float32_is_refused(tmp_path):
    fit(data=(X.astype(float) + 1e-12, Y), checkpoint_dir=tmp_path, callback=at_once)
    with refused(tmp_path, "beyond float32"):
        fit(data=(X.astype(float) + 2e-12, Y), checkpoint_dir=tmp_path)


def test_a_later_format_is_refused(saved):
    later = Store(saved)
    later.write(later.read()._replace(format=store.FORMAT + 1))
    with refused(saved, "Upgrade"):
        fit(checkpoint_dir=saved)
