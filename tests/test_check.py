import pytest

from adaspider_jax import check


@pytest.mark.slow
def test_every_check_passes_here(capsys):
    assert check.main(["--rows", "2000"])
    assert capsys.readouterr().out.count("right") == 8


def test_a_wrong_answer_fails(monkeypatch, capsys):
    monkeypatch.setattr(
        check, "_checks", lambda rows: [("NaN", float, lambda _: float("nan"))]
    )
    assert not check.main([])
    assert "WRONG" in capsys.readouterr().out
