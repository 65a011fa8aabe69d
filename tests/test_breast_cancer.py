import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "breast_cancer.py"


def test_the_example_fits_and_shows_errors_and_a_plot(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed, bar = capsys.readouterr()
    figures, table = printed.split("\n\n")
    report = dict(line.rsplit(maxsplit=1) for line in figures.splitlines())
    assert report["status"] == "CONVERGED"
    assert float(report["loss"]) < 0.2  # The start has log 2.
    assert float(report["held-out accuracy"].rstrip("%")) > 90
    assert f"{report['passes']} passes" in bar
    assert table.splitlines()[1].startswith("mean area")
    assert (tmp_path / "breast_cancer.png").stat().st_size > 1000
