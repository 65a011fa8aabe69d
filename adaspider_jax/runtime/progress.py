"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from adaspider_jax.runtime.result import Record


@contextlib.contextmanager
def progress_bar(shown: bool | None) -> Iterator[Callable[[Record], None]]:
    """Gives a function that shows a record. `None` shows it only where someone looks."""
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not shown or sys.stderr is None:  # As under pythonw.
        yield lambda record: None
        return
    from tqdm import tqdm

    # The budget is a limit that most runs never near, so the bar has no total.
    with tqdm(bar_format="{n:.1f} passes [{elapsed}]{postfix}", miniters=0) as bar:

        def show(record: Record) -> None:
            figures = f"loss {record.loss:.6g}, gradient norm {record.grad_norm:.2e}"
            bar.set_postfix_str(figures, refresh=False)
            bar.update(record.passes - bar.n)

        yield show
