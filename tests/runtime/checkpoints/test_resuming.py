"""The same call resumes, to the same bits."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adaspider_jax as asj
from adaspider_jax import _chunks
from adaspider_jax.runtime import precisions
from adaspider_jax.runtime.checkpoints.store import CheckpointError, Store
from tests.runtime.checkpoints import stored
from tests.runtime.checkpoints.runs import OPTIMIZERS, X, Y, fit

ROOT = Path(__file__).parents[3]


def assert_same_bits(result, expected):
    assert (result.status, result.passes) == (expected.status, expected.passes)
    assert (result.loss, result.grad_norm) == (expected.loss, expected.grad_norm)
    ours, theirs = (
        (r.params, r.last_params, r.aux, r.history._replace(seconds=None))
        for r in (result, expected)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert (np.diff(result.history.seconds) >= 0).all()


def stop_after(passes):
    return lambda record, _: record.passes > passes


def kill_on_sight(pattern, folder, name, delay=0.0):
    command = [sys.executable, "-m", "tests.runtime.checkpoints.runs", folder, name]
    with subprocess.Popen(command, cwd=ROOT) as child:
        while child.poll() is None and not any(folder.glob(pattern)):
            time.sleep(0.002)
        time.sleep(delay)
        child.kill()
    assert child.returncode == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sigkill_changes_no_bit(name, tmp_path):
    kill_on_sight("*-00000[3-9]*", tmp_path, name)
    if name == "autospider":  # A resumed run is killed in its turn.
        kill_on_sight("*-00001?", tmp_path, name, delay=0.05)
    seen = []
    options = {"optimizer": OPTIMIZERS[name]}
    resumed = fit(checkpoint_dir=tmp_path, callback=lambda r, _: seen.append(r), **options)
    assert seen[0].passes > 1  # It did not start again.
    assert_same_bits(resumed, fit(**options))
    assert len(os.listdir(tmp_path)) == 2


DOUBLES = {"params": np.zeros(5), "data": (X.astype(float) / 3, Y)}
RUNS = {
    "default": {},
    "autospider": {"optimizer": OPTIMIZERS["autospider"]},
    "into float64": {"optimizer": OPTIMIZERS["adaspider"], "rtol": 1e-10, **DOUBLES},
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_every_kind_of_moment_resumes_to_the_same_bits(name, tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "_SMALL", 0)
    saves, write = [], Store.write
    with monkeypatch.context() as patch:
        patch.setattr(_chunks, "CALL_SECONDS", 0)
        patch.setattr(Store, "write", lambda _, contents: saves.append(contents))
        whole = fit(checkpoint_dir=tmp_path, checkpoint_seconds=0, **RUNS[name])
    assert whole.converged
    assert saves[-1].notes["wide"] == (name != "autospider")
    # The first of each kind of moment (a step, a check, a test, in either precision), the
    # moment before it, and the end.
    kinds = [[x.notes["moved"], x.notes["wide"], *x.arrays["tested"]] for x in saves]
    firsts = {kinds.index(kind) for kind in kinds}
    for index in firsts | {i - 1 for i in firsts if i} | {len(saves) - 1}:
        write(Store(tmp_path / str(index)), saves[index])
        assert_same_bits(fit(checkpoint_dir=tmp_path / str(index), **RUNS[name]), whole)


def test_the_answer_of_a_newton_run_that_was_cut_short_resumes_it(tmp_path):
    with pytest.warns(asj.ConvergenceWarning):
        short = fit(max_passes=4, checkpoint_dir=tmp_path)
    assert short.loss < short.history.loss[0]
    assert fit(params=short.params, checkpoint_dir=tmp_path).converged


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_finished_run_goes_on_with_a_larger_budget(name, tmp_path):
    options = {"optimizer": OPTIMIZERS[name], "checkpoint_dir": tmp_path, "rtol": 1e-5}
    with pytest.warns(asj.ConvergenceWarning):
        short = fit(max_passes=5, **options)
    with pytest.warns(asj.ConvergenceWarning):
        assert_same_bits(fit(max_passes=5, **options), short)
    longer = fit(params=short.params, **options)
    assert longer.converged
    np.testing.assert_array_equal(
        longer.history.loss[: len(short.history.loss)], short.history.loss
    )


def test_a_converged_run_goes_on_with_a_tighter_tolerance(tmp_path):
    loose = fit(checkpoint_dir=tmp_path, rtol=1e-1)
    tight = fit(checkpoint_dir=tmp_path, rtol=1e-5)
    checks = len(loose.history.loss)
    assert tight.passes > loose.passes
    assert tight.grad_norm <= 1e-5 * tight.history.grad_norm[0] < loose.grad_norm
    np.testing.assert_array_equal(tight.history.seconds[:checks], loose.history.seconds)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_saves(error, tmp_path):
    def interrupt(record, _):
        if record.passes > 3:
            raise error

    if error is KeyboardInterrupt:
        assert fit(checkpoint_dir=tmp_path, callback=interrupt).status is asj.Status.STOPPED
    else:
        with pytest.raises(error):
            fit(checkpoint_dir=tmp_path, callback=interrupt)
    seen = []
    resumed = fit(checkpoint_dir=tmp_path, callback=lambda r, _: seen.append(r.passes))
    assert seen[0] > 3
    assert_same_bits(resumed, fit())


@pytest.mark.slow
def test_unusual_leaves_survive(tmp_path):
    """A key in the state, bfloat16, an empty array, a frozen leaf, and aux."""
    params = {"w": jnp.zeros(5, jnp.bfloat16), "none": jnp.zeros((0, 2)), "b": 0.5}

    def loss(p, example):
        margin = example[1] * (example[0] @ p["w"] + p["b"] + p["none"].sum())
        return jax.nn.softplus(-margin), {"margin": margin}

    def run(passes, **options):
        return asj.minimize(
            loss,
            params,
            (X, Y),
            has_aux=True,
            trainable={"w": True, "none": True, "b": False},
            optimizer=optax.noisy_sgd(0.1, key=jax.random.key(1)),
            callback=stop_after(passes),
            **options,
        )

    run(2, checkpoint_dir=tmp_path)
    resumed = run(6, checkpoint_dir=tmp_path)
    assert resumed.params["w"].dtype == jnp.bfloat16
    assert_same_bits(resumed, run(6))


@pytest.mark.parametrize("name", sorted(os.listdir(stored.FOLDER)))
def test_a_stored_checkpoint_opens(name, tmp_path):
    folder = shutil.copytree(stored.FOLDER / name, tmp_path / name)
    contents = Store(folder).read()
    history, best = contents.arrays["history"][0], contents.arrays["best"]
    with pytest.warns(asj.ConvergenceWarning, match="max_passes"):
        opened = stored.fit(name, checkpoint_dir=folder, max_passes=1)
    held = np.concatenate([x.ravel() for x in best[: 2 if contents.format == 1 else 1]])
    np.testing.assert_array_equal(np.r_[opened.params["b"], opened.params["w"]], held)
    np.testing.assert_array_equal(np.transpose(opened.history[:4]), history)
    assert opened.passes == contents.notes["examples"] / 90
    assert len(opened.history.aux["accuracy"]) == len(history)
    resumed, fresh = stored.fit(name, checkpoint_dir=folder), stored.fit(name)
    np.testing.assert_array_equal(resumed.history.seconds[: len(history)], history[:, 1])
    assert resumed.converged
    assert resumed.passes > history[-1, 0]
    np.testing.assert_allclose(resumed.params["w"], fresh.params["w"], atol=1e-2)


def test_a_published_method_goes_on_from_its_exact_state_in_format_1(tmp_path):
    name = "adaspider-format-1"
    folder = shutil.copytree(stored.FOLDER / name, tmp_path / name)
    resumed = stored.fit(name, checkpoint_dir=folder, callback=stop_after(9))
    fresh = stored.fit(name, callback=stop_after(9))
    np.testing.assert_array_equal(resumed.history.passes, fresh.history.passes)
    np.testing.assert_allclose(
        resumed.history.grad_norm, fresh.history.grad_norm, atol=1e-6
    )


def test_other_files_are_left_alone(tmp_path):
    others = ["notes.txt", "adaspider-best", "adaspider-000001.bak", "7"]
    for name in others:
        (tmp_path / name).write_text(name)
    fit(checkpoint_dir=tmp_path, checkpoint_seconds=0, callback=stop_after(3))
    assert [(tmp_path / name).read_text() for name in others] == others
    assert len(os.listdir(tmp_path)) == len(others) + 2


def test_a_failed_save_warns_and_the_run_goes_on(tmp_path, monkeypatch):
    def fill_the_disk(record, _):
        def refuse(*_):
            raise OSError("No space left on device")

        monkeypatch.setattr(Store, "write", refuse)

    with pytest.warns(RuntimeWarning, match="No space left"):
        assert fit(checkpoint_dir=tmp_path, callback=fill_the_disk).converged


def test_a_directory_that_cannot_be_used_is_an_error_at_once(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(NotADirectoryError):
            fit(checkpoint_dir=place, callback=lambda *_: pytest.fail("It ran."))
    with pytest.raises(ValueError, match="local or mounted"):
        fit(checkpoint_dir="scheme://run")


def test_two_runs_do_not_share_a_directory(tmp_path):
    first, second = Store(tmp_path), Store(tmp_path)
    fit(checkpoint_dir=tmp_path, callback=stop_after(0))
    contents = first.read()
    with pytest.raises(CheckpointError, match="Another run"):
        second.write(contents)


@pytest.mark.parametrize("name", ["lr[0.1]/run", "a\\b", "*?"])
def test_any_name_of_a_directory_resumes(name, tmp_path):
    seen, folder = [], tmp_path / name
    fit(checkpoint_dir=folder, callback=lambda record, _: record.passes > 2)
    assert fit(checkpoint_dir=folder, callback=lambda r, _: seen.append(r)).converged
    assert seen[0].passes > 2


def test_the_first_save_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "savez", lambda file, real=np.savez, **_: real(file))
    with pytest.raises(OSError, match="does not hold what was written"):
        fit(checkpoint_dir=tmp_path)
    assert not os.listdir(tmp_path)


def test_a_second_run_is_refused_at_once_and_the_first_goes_on(tmp_path):
    def intrude(*_):
        with pytest.raises(CheckpointError, match="Another run is saving"):
            fit(checkpoint_dir=tmp_path)

    first = fit(checkpoint_dir=tmp_path, callback=intrude)
    assert_same_bits(fit(checkpoint_dir=tmp_path), first)


@pytest.mark.parametrize("save", [1, 2, 3])
def test_ctrl_c_during_a_save_loses_nothing(save, tmp_path, monkeypatch):
    saves = []

    def press(handle):
        saves.append(handle)
        if len(saves) >= save:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", press)
        result = fit(checkpoint_dir=tmp_path, checkpoint_seconds=0)
    signal.signal(signal.SIGINT, previous)
    assert result.status is asj.Status.STOPPED
    assert_same_bits(fit(checkpoint_dir=tmp_path), fit())


def test_without_an_interval_only_the_start_and_the_end_are_saved(tmp_path):
    assert fit(checkpoint_dir=tmp_path, checkpoint_seconds=None).converged
    assert sorted(os.listdir(tmp_path)) == ["adaspider-000001", "adaspider-000002"]
