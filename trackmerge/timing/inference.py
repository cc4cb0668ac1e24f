"""Says what the calls of a model without gradients were: forward, generation or evaluation.

    between a forward and its backward                        forward
    in every step, several in a row of the trained model      generation, which is named by its function
    in every step, of another model or in training mode       forward, as of a teacher or a frozen encoder
    any other                                                 evaluation, with all that lies between the calls

Within a framework's training step, a call counts as one that comes in every step.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec

from trackmerge.model.code import Place
from trackmerge.timing.parts import EVALUATING, FORWARD, GAP, GENERATING, INFERENCE, LOADING, PAUSE, Span
from trackmerge.timing.step import Inference, Stretch

_EVERY_STEP = 3  # So many steps in a row. Evaluation often comes both before and after the first.
_SEVERAL = 3
_MAX_SITES = 1_024


@dataclass
class Run:
    """The steps in a row in which one line has called one model."""

    last: int
    length: int = 1


Runs = dict[Hashable, Run]


class Inferences:
    """It must `see` each step in order, and may `label` one as soon as that `is_known`."""

    def __init__(self) -> None:
        self._runs: Runs = {}
        self._number = 0
        self._training_loaders: set[Hashable] = set()

    def see(self, number: int, stretches: list[Stretch]) -> Runs:
        self._number, found = number, {}
        for site in [each.site.site for each in stretches if each.site and _is_call(each)]:
            run = self._runs.pop(site, None)
            if run is None or number > run.last + 1:
                run = Run(number)
            run.length += number > run.last
            run.last, found[site], self._runs[site] = number, run, run
        while len(self._runs) > _MAX_SITES:
            del self._runs[next(iter(self._runs))]
        return found

    def is_known(self, runs: Runs) -> bool:
        return all(run.length >= _EVERY_STEP or self._number > run.last + 1 for run in runs.values())

    def label(self, stretches: list[Stretch], runs: Runs) -> list[Stretch]:
        """Gives stretches in which no inference is left."""
        labelled: list[Stretch] = []
        for computes, group in itertools.groupby(stretches, lambda each: each.part.computes):
            streak = list(group)
            labelled += streak if computes else self._label_streak(streak, runs)
        return labelled

    def note_loaders(self, stretches: list[Stretch]) -> None:
        """These stretches hold no evaluation."""
        if len(self._training_loaders) < _MAX_SITES:
            self._training_loaders.update(each.site for each in stretches if each.part.span is LOADING)

    def _label_streak(self, streak: list[Stretch], runs: Runs) -> list[Stretch]:
        """No training lies between these."""
        calls: dict[int, Inference] = {n: each.site for n, each in enumerate(streak) if _is_call(each)}
        counts = Counter(call.model for call in calls.values())
        places: dict[Span, list[int]] = {EVALUATING: [], GENERATING: [], FORWARD: []}
        for index, call in calls.items():
            recurs = call.in_training_step or runs[call.site].length >= _EVERY_STEP
            places[_verdict(call, recurs, counts[call.model])].append(index)
        for index in places[FORWARD]:
            streak[index].part = streak[index].part.within(FORWARD)
        if found := places[GENERATING]:
            _relabel(streak[found[0] : found[-1] + 1], GENERATING)
        if found := places[EVALUATING]:
            return self._widen_evaluation(streak, found[0], found[-1] + 1)
        self.note_loaders(streak)
        return streak

    def _widen_evaluation(self, streak: list[Stretch], start: int, stop: int) -> list[Stretch]:
        """It also has its loader's first and last call, and what its function does before and after the model's."""
        own = {each.site for each in streak[start:stop] if each.part.span is LOADING}
        usual = self._training_loaders

        def is_own(index: int) -> bool:
            if not (0 <= index < len(streak) and streak[index].part.span is LOADING):
                return False
            return streak[index].site in own or (bool(usual) and streak[index].site not in usual)

        while is_own(start - 2):
            start -= 2
        while is_own(stop + 1):
            stop += 2
        inside = streak[start:stop]
        _relabel(inside, EVALUATING)
        places = {sample.place for each in inside for sample in each.samples}
        before = _share_out(streak[start - 1], places)[::-1] if start else []
        after = _share_out(streak[stop], places) if stop < len(streak) else []
        return [*streak[: max(start - 1, 0)], *before, *inside, *after, *streak[stop + 1 :]]


def _is_call(stretch: Stretch) -> bool:
    return stretch.part.span is INFERENCE and not stretch.part.computes and stretch.site is not None


def _verdict(call: Inference, recurs: bool, in_a_row: int) -> Span:
    if call.is_forward:
        return FORWARD
    if recurs and call.is_trained and in_a_row >= _SEVERAL:
        return GENERATING
    is_validation = call.is_trained and not call.in_training_mode and not call.in_training_step
    return FORWARD if recurs and not is_validation else EVALUATING


def _relabel(stretches: list[Stretch], span: Span) -> None:
    for stretch in stretches:
        if stretch.part.kind != PAUSE:
            stretch.part = stretch.part.within(span)


def _share_out(gap: Stretch, places: set[Place]) -> list[Stretch]:
    """The share of a gap whose samples have one of the evaluation's places, and then the rest of it."""
    own = tuple(sample for sample in gap.samples if sample.place in places)
    if not own or gap.part is not GAP:
        return [gap]
    share = sum(sample.weight for sample in own) / sum(sample.weight for sample in gap.samples)
    ms = share * gap.host
    taken = Stretch(gap.part.within(EVALUATING), gap.began, gap.ended, None, ms, ms, samples=own)
    others = tuple(sample for sample in gap.samples if sample.place not in places)
    return [taken, msgspec.structs.replace(gap, ms=gap.ms - ms, host=gap.host - ms, samples=others)]
