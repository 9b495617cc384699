# exercise w4d7.SloScheduler
"""Week 4, day 7: a scheduler that meets the SLOs of as many requests as it can.

The whole file is yours. Override any of the inherited methods, and add any helpers.

A request meets its SLOs if its first token comes within its TTFT target, and no two of its tokens
are more than `settings.target_itl_ms` apart. Its TTFT target is the longer of
`settings.target_ttft_ms`, and `settings.target_ttft_factor` times the time of one pass over its
whole prompt. The goal is the highest request rate at which 90% of requests meet their SLOs.

`self.pace` is a `Timing`. Its `clock()` is the time in seconds, and its `costs` predict the time of
a pass from the passes so far. A request is added between passes, so it may have arrived as early as
the latest pass began. Its `limit` says nothing about how long its answer will be.

Whatever the load, these invariants must hold:

1. A plan has at most `settings.budget` tokens, and at most `settings.seats` sequences are running.
2. Every position is computed before it is read, in a page that holds nothing else that is still
   needed. When a request ends or is removed, its pages are given back.
3. Every request gets its whole answer, however late, unless the engine calls `remove`. It may do
   that between any two passes, even for a request that has ended. While there are requests, no
   plan is empty.
4. Once a request has waited for 30 times its TTFT target, for its first token or for its next, no
   request that arrives after that moment gets a token before it does.
5. Plans depend only on the settings, the requests so far and `self.pace`.
6. The chunks' sizes go through `_limit_scoring(prefills, counts)`, as in `Scheduler.split`. That
   bounds the memory of requests for a prompt's log probabilities.
"""

import heapq
import math
import statistics
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import takewhile

from tiny_llm_kit.engine_settings import EngineSettings
from tiny_llm_kit.plan import Plan

from .pacing import SMALLEST_CHUNK
from .prefix_cache import PrefixCache
from .pressure import PreemptingScheduler
from .scheduler import _limit_scoring
from .sequence import Sequence, by_rank
from .timing import Timing

PATIENCE = 30  # A postponed request's new deadline, in TTFT targets from its arrival.
WIDEST_MARGIN = 2  # At least half of the ITL target is used, however bad the predictions are.
ON_TIME, POSTPONED = 0, 1  # A sequence's `priority`.


class SloScheduler(PreemptingScheduler):
    """Earliest deadline first, in passes that are as long as the ITL target allows.

    When the prompts cannot all be on time, the most expensive are postponed, and get whatever time
    is spare. The sort key (`rank`) is the deadline, so it changes once if a request is postponed.
    """

    pace: Timing

    def __init__(self, pages: PrefixCache, settings: EngineSettings, pace: Timing) -> None:
        super().__init__(pages, settings, pace)
        self._added: dict[int, float] = {}  # When each request was added.
        self._arrived: dict[int, float] = {}  # For each request that can still be on time.
        self._predicted = 0.0  # The time of the latest pass, if its chunks were cut to fit.
        self._overruns = deque([1.1], maxlen=256)  # Such passes' times, over their predictions.
        self._margin = _margin_for(self._overruns)

    def add(self, sequence: Sequence) -> None:
        sequence.priority = ON_TIME
        super().add(sequence)
        self._added[sequence.id] = now = self.pace.clock()
        # Unless the engine was idle, the request may have come as early as the latest pass began.
        waited = self.pace.costs.last if self.running else 0
        self._arrived[sequence.id] = now - waited

    def remove(self, request: int) -> None:
        self._added.pop(request, None)
        self._arrived.pop(request, None)
        super().remove(request)

    def commit(self, plan: Plan, sampled: Mapping[int, int]) -> None:
        for request in self._arrived.keys() & sampled.keys():
            del self._arrived[request]
        super().commit(plan, sampled)

    def rank_of(self, sequence: Sequence) -> tuple[int, int]:
        return _sort_key(self.pace.clock() + self._ttft_target(sequence), sequence)

    def admit(self) -> None:
        if self._predicted:
            self._overruns.append(self.pace.costs.last / self._predicted)
            self._predicted, self._margin = 0, _margin_for(self._overruns)
            self.pace.costs.target = self.pace.target / self._margin  # Fit the passes that we make.
        if self._arrived:
            self._postpone_the_hopeless()
        super().admit()

    def next_in_line(self) -> Sequence | None:
        """Admit a postponed request only to fill a pass, and leave room for those yet to come."""
        first = self.waiting.first()
        if first is None or self._could_overtake(first):
            return None
        if self._is_urgent(first) or not self.running:
            return first
        settings, pages = self.settings, self.pages
        is_needed = sum(sequence.gap for sequence in self.prefills()) < settings.budget
        has_place = len(self.running) < settings.seats - settings.reserved_seats
        in_use = pages.num_blocks - pages.available + pages.pages_for(len(first.tokens))
        has_pages = in_use <= 0.75 * max(pages.num_blocks, pages.may_grow_to)
        return first if is_needed and has_place and has_pages else None

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """Only a postponed request gives way, and never once its answer has begun."""
        if not self._is_urgent(sequence):
            return None
        candidates = [s for s in self.running if s.rank > sequence.rank and not self._is_urgent(s)]
        return candidates[-1] if candidates and self.would_fit(sequence, candidates) else None

    def split(self, decodes: list[Sequence], prefills: list[Sequence], left: int) -> list[int]:
        """Give each prefill in turn the largest chunk that keeps the pass within its time."""
        if not prefills:
            return []
        costs = self.pace.costs
        seconds, allowed = self._decode_time(decodes), math.inf
        if decodes:  # With none, there is no stream to stall.
            allowed = self._time_allowed(seconds) - costs.delay()
            # Predictions are unreliable far beyond the passes that have been timed.
            left = min(left, max(SMALLEST_CHUNK, 2 * costs.largest))
        cap = self.settings.long_prefill_token_threshold or left
        counts: list[int] = []
        is_cut = False
        for sequence in prefills:
            if allowed == math.inf and any(counts) and not self._is_urgent(sequence):
                allowed = self.pace.target  # It must not hold up the first tokens of the others.
            most = min(sequence.gap, cap, left)
            time_of = partial(costs.prices.of_piece, sequence.computed)
            count = bisect_right(range(1, most + 1), allowed - seconds, key=time_of)
            is_cut = is_cut or count < most
            if not counts and sequence.id not in self._arrived and self._is_urgent(sequence):
                count = max(count, min(SMALLEST_CHUNK, most))  # It has waited long enough.
            counts.append(count)
            seconds += time_of(count) if count else 0
            left -= count
        self._predicted = seconds if is_cut and any(counts) else 0
        return _limit_scoring(prefills, counts)

    def _postpone_the_hopeless(self) -> None:
        """Apply Moore and Hodgson's rule: at a deadline that would be missed, drop the longest."""
        decode_time = self._decode_time([s for s in self.running if s.gap == 1])
        allowed = self._time_allowed(decode_time)
        share = max(1 - decode_time / allowed, 0.01)  # Of each pass, for chunks.
        finish = self.pace.clock() + allowed / 2  # A first token waits for the end of its pass.
        kept: list[tuple[float, int]] = []  # A heap, with the longest on top.
        for sequence in sorted((self.sequences[request] for request in self._arrived), key=by_rank):
            deadline = self._arrived[sequence.id] + self._ttft_target(sequence)
            seconds = self._prefill_time(sequence) / share
            heapq.heappush(kept, (-seconds, sequence.id))
            finish += seconds
            while finish > deadline and sequence.priority == ON_TIME:
                minus_seconds, longest = heapq.heappop(kept)
                finish += minus_seconds
                self._postpone(self.sequences[longest])

    def _postpone(self, sequence: Sequence) -> None:
        deadline = self._arrived.pop(sequence.id) + PATIENCE * self._ttft_target(sequence)
        (self.running if sequence.table else self.waiting).remove(sequence)
        sequence.priority, sequence.rank = POSTPONED, _sort_key(deadline, sequence)
        if sequence.table:
            insort(self.running, sequence, key=by_rank)
        else:
            self.waiting.add(sequence)

    def _is_urgent(self, sequence: Sequence) -> bool:
        """A postponed request is urgent again once its answer begins, or its deadline is near."""
        if sequence.priority == ON_TIME or sequence.cached is not None:
            return True
        return sequence.rank <= _sort_key(self.pace.clock() + self._least_ttft, sequence)

    def _could_overtake(self, sequence: Sequence) -> bool:
        """Whether it came after the deadline of a postponed prompt that is still in prefill.

        Being first is not enough for that prompt, since a cap on its chunks leaves room for others.
        """
        added = _sort_key(self._added[sequence.id], sequence)
        return any(
            s.priority == POSTPONED and s.cached is None and s.rank < added for s in self.running
        )

    @property
    def _least_ttft(self) -> float:
        return (self.settings.target_ttft_ms or 0) / 1000

    def _ttft_target(self, sequence: Sequence) -> float:
        if factor := self.settings.target_ttft_factor:
            alone = self.pace.costs.predict([(0, len(sequence.tokens))])
            return max(self._least_ttft, factor * alone)
        return self._least_ttft

    def _time_allowed(self, decode_time: float) -> float:
        """Return how long to make a pass, with a margin for the recent errors of prediction."""
        if decode_time > self.pace.target:  # The streams miss their SLO whatever is done.
            return self.pace.stretch * decode_time
        return self.pace.target / self._margin

    def _decode_time(self, decodes: list[Sequence]) -> float:
        """Predict a pass with these decodes, before its chunks are added."""
        return self.pace.costs.predict([(sequence.computed, 1) for sequence in decodes])

    def _prefill_time(self, sequence: Sequence) -> float:
        start = sequence.computed
        if not sequence.table:  # It is waiting, so it has not yet used the prefix cache.
            cached = takewhile(self.pages.page_of.__contains__, self.hashes(sequence))
            start = len(list(cached)) * self.pages.block_size
        return self.pace.costs.prices.of_piece(start, len(sequence.tokens) - start)


def _margin_for(overruns: deque[float]) -> float:
    """Return how many times its prediction the next pass may take.

    One long pass stalls every stream, so this errs on the high side.
    """
    above_the_worst = 1.02 * max(1, *overruns)
    # On a noisy machine, the next overrun may be far worse than any so far.
    typical_error = statistics.median(abs(overrun - 1) for overrun in overruns)
    for_noise = 1 + 10 * typical_error
    return min(max(above_the_worst, for_noise), WIDEST_MARGIN)


def _sort_key(deadline: float, sequence: Sequence) -> tuple[int, int]:
    return round(deadline * 1e6), sequence.id
