"""The package logger, and progress reporting for iterative stages."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from tqdm import tqdm

log = logging.getLogger("sparkrec")


@contextmanager
def track_iterations(label: str, total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """Yield a callback that takes the completed iteration count and a status text.

    The callback updates a progress bar if stderr is a terminal, and otherwise logs one line.
    """
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield lambda iteration_count, status: log.info(
            "  %s %d: %s", label, iteration_count, status
        )
        return
    with tqdm(desc=f"  {label}", total=total, leave=False, unit="") as progress_bar:

        def update_progress(iteration_count: int, status: str) -> None:
            progress_bar.set_postfix_str(status, refresh=False)
            progress_bar.update(iteration_count - progress_bar.n)

        yield update_progress


def report_convergence(
    algorithm_name: str, iteration_count: int, residual: float, converged: bool
) -> dict[str, float]:
    """Return the convergence metadata for the manifest, and log a warning if not `converged`."""
    if not converged:
        log.warning(
            "%s did not converge in %d rounds (residual %.1e).",
            algorithm_name,
            iteration_count,
            residual,
        )
    return {"rounds": iteration_count, "residual": float(residual), "converged": bool(converged)}
