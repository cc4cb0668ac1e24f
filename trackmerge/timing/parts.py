"""The spans that are timed, and what those that are open say about a stretch of time."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

COMPUTING = ("forward", "backward", "sync", "optimizer")
PHASES = ("data", *COMPUTING)
OTHER = "other"  # In a step, but in none of its phases.
STEP = "step"
EVALUATION, CHECKPOINT = "evaluation", "checkpoint"
WORK, WAIT, PAUSE = KINDS = ("work", "wait", "pause")

_MAX_NAMES = 1_024


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """Something that is seen to begin and to end. One `by_hand` is a `timed` block."""

    name: str
    phase: str = ""
    kind: str = ""
    by_hand: bool = False


FORWARD, BACKWARD, SYNC, OPTIMIZER = (Span(name, name) for name in COMPUTING)
LOADING = Span("data", "data")
SAVING = Span(CHECKPOINT, kind=PAUSE)
ASIDE = Span("", kind=PAUSE)  # Slow work of our own.
# A model's call without gradients or in eval mode. It later turns out to be forward, or one of the next two.
INFERENCE = Span("forward", "forward")
EVALUATING = Span(EVALUATION, kind=PAUSE)
GENERATING = Span("generation", OTHER)


@functools.lru_cache(_MAX_NAMES)
def block(name: str, kind: str | None) -> Span:
    kind = kind or (PAUSE if name in (EVALUATION, CHECKPOINT) else "")
    return Span(name, name if name in PHASES and kind != PAUSE else "", kind, by_hand=True)


@dataclass(frozen=True, eq=False, slots=True)
class Part:
    """What a stack of open spans makes of the time. The parts of a step do not overlap, and add up to it."""

    span: Span | None = None  # The innermost.
    name: str = OTHER
    phase: str = OTHER
    kind: str = ""
    pause: str = ""  # The name of the innermost pause.
    blocks: tuple[str, ...] = ()  # Those that have keys of their own, beside the phases.
    in_step_block: bool = False
    is_stated: bool = False  # A block has named the phase, which overrules the hooks.
    computes: bool = False  # It is known to be the model's own work, so no sample is needed.
    inner: dict[Span, Part] = field(default_factory=dict, repr=False)

    def within(self, span: Span) -> Part:
        if span not in self.inner:
            if len(self.inner) >= _MAX_NAMES:
                self.inner.clear()
            self.inner[span] = self._make(span)
        return self.inner[span]

    def _make(self, span: Span) -> Part:
        """All that lies in a pause is a pause. Elsewhere a span without a kind has that of the one around it."""
        kind = PAUSE if self.kind == PAUSE else span.kind or self.kind
        phase = span.phase if span.phase and (span.by_hand or not self.is_stated) else self.phase
        is_stated = self.is_stated or (span.by_hand and bool(span.phase))
        has_key = span.by_hand and span.kind != PAUSE and span.name not in (*PHASES, STEP, OTHER)
        return Part(
            span,
            span.name,
            phase,
            kind,
            span.name if span.kind == PAUSE else self.pause,
            (*self.blocks, span.name) if has_key else self.blocks,
            self.in_step_block or (span.name == STEP and span.kind != PAUSE),
            is_stated,
            phase in COMPUTING and kind != PAUSE and (span is not INFERENCE or is_stated),
        )


GAP = Part()
# In a step that is not split: gaps and the model's passes together, of which only the gaps' sum is known.
UNSPLIT = Part(computes=True)
