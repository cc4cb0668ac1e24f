"""Keeps an error in timing from reaching the user's training.

Code that runs in every step wraps its work in a plain `try`, which costs nothing, and hands an error over with
`with guard: raise`. Code of the user's never runs inside the guard, so their own errors pass unchanged.
"""

from __future__ import annotations

from trackmerge.model.notices import FailOpen

_MAX_ERRORS = 1_000


class TimingGuard(FailOpen):
    """Timing goes on after an error. It is switched `off` if errors keep coming, since half-done work piles up."""

    def __init__(self) -> None:
        super().__init__("timing")
        self.off = False
        self._errors = 0
        # For work that only reads the times, such as a survey. Its errors leave the times themselves right.
        self.minor = FailOpen("the analysis of the step times")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if swallowed := super().__exit__(kind, error, traceback):
            self._errors += 1
            self.off = self._errors >= _MAX_ERRORS
        return swallowed
