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

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from tiny_llm_kit.engine_settings import EngineSettings
from tiny_llm_kit.plan import Plan

from .prefix_cache import PrefixCache
from .pressure import PreemptingScheduler
from .scheduler import _limit_scoring
from .sequence import Sequence, by_rank
from .timing import Timing

# The design is a polite queue, formed anew for every pass. The prompts join it cheapest first, and
# each may pass those who can spare the time. One that would still be late goes on standby, where it
# gets only what is left, until it has waited so long that it is owed a first token.
OWED, BOOKED, STANDBY = range(3)  # The first half of a `rank`.
PATIENCE = 30  # In TTFT targets.
FILL = 0.96  # The share of the ITL target that a pass is planned to take.


@dataclass
class Ticket:
    earliest: float  # It arrived between these two times.
    latest: float


@dataclass
class Place:
    sequence: Sequence
    work: float  # The seconds that its prompt still needs.
    slack: float  # How much longer it could wait, and still be on time.


def _cut_in(line: list[Place], new: Place) -> bool:
    """Join at the back, and pass those who can spare the time. Stay only if that is enough."""
    index, slack = len(line), new.slack - sum(place.work for place in line)
    while index and line[index - 1].slack >= new.work:
        ahead = line[index - 1]
        if slack >= ahead.slack - new.work:  # Passing it would leave it the worse off of the two.
            break
        index, slack = index - 1, slack + ahead.work
    if slack < 0:
        return False
    for place in line[index:]:
        place.slack -= new.work
    line.insert(index, Place(new.sequence, new.work, slack))
    return True


class SloScheduler(PreemptingScheduler):
    pace: Timing

    def __init__(self, pages: PrefixCache, settings: EngineSettings, pace: Timing) -> None:
        super().__init__(pages, settings, pace)
        self.ttft = settings.target_ttft_ms / 1000
        self.tickets: dict[int, Ticket] = {}  # For those with no token yet, the oldest first.
        self.places: dict[int, int] = {}

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        now = self.pace.clock()
        self.tickets[sequence.id] = Ticket(now - self.pace.costs.last, now)

    def remove(self, request: int) -> None:
        self.tickets.pop(request, None)
        super().remove(request)

    def commit(self, plan: Plan, sampled: Mapping[int, int]) -> None:
        for piece in plan.pieces:
            if piece.samples and piece.request in self.tickets and (sequence := self.owner(piece)):
                is_on_time = self.time_left(sequence) > -self.pace.target / 2
                self.move(sequence, BOOKED if is_on_time else STANDBY)
                del self.tickets[sequence.id]
        super().commit(plan, sampled)

    def rank_of(self, sequence: Sequence) -> tuple[int, int]:
        return BOOKED, sequence.id

    def move(self, sequence: Sequence, cabin: int) -> None:
        if sequence.rank[0] == cabin:
            return
        if sequence.table:
            sequence.rank = cabin, sequence.id
            self.running.sort(key=by_rank)
        else:
            self.waiting.remove(sequence)
            sequence.rank = cabin, sequence.id
            self.waiting.add(sequence)

    def work_left(self, sequence: Sequence) -> float:
        start = sequence.computed
        if not sequence.table:
            cached = takewhile(self.pages.page_of.__contains__, self.hashes(sequence))
            start = len(list(cached)) * self.pages.block_size
        return self.pace.costs.prices.of_piece(start, len(sequence.tokens) - start)

    def time_left(self, sequence: Sequence) -> float:
        ticket = self.tickets[sequence.id]
        alone = self.pace.costs.predict([(0, len(sequence.tokens))])
        target = max(self.ttft, self.settings.target_ttft_factor * alone)
        return (ticket.earliest + ticket.latest) / 2 + target - self.pace.clock()

    def form_line(self) -> None:
        now, costs = self.pace.clock(), self.pace.costs
        streams = [(s.computed, 1) for s in self.running if s.gap == 1]
        share = max(1 - costs.predict(streams) / (FILL * self.pace.target), 0.1)
        hopeful = []
        for request, ticket in self.tickets.items():
            sequence = self.sequences[request]
            if now > ticket.earliest + (PATIENCE - 2) * self.ttft:
                self.move(sequence, OWED)
            elif (time := self.time_left(sequence)) < 0:
                self.move(sequence, STANDBY)
            else:  # A first token comes only when its pass ends, so keep some time in hand.
                work = self.work_left(sequence) / share
                hopeful.append(Place(sequence, work, time - work - self.pace.target / 2))

        line: list[Place] = []
        for place in sorted(hopeful, key=lambda place: place.work):
            self.move(place.sequence, BOOKED if _cut_in(line, place) else STANDBY)
        self.places = {place.sequence.id: index for index, place in enumerate(line)}

    def turn(self, sequence: Sequence) -> tuple[int, int, int]:
        return sequence.rank[0], self.places.get(sequence.id, 0), sequence.id

    def is_barred(self, sequence: Sequence) -> bool:
        """Return whether it arrived after an unanswered request had run out of patience."""
        if ticket := self.tickets.get(sequence.id):
            oldest = next(iter(self.tickets.values()))
            return ticket is not oldest and ticket.latest > oldest.earliest + PATIENCE * self.ttft
        return False

    def admit(self) -> None:
        self.form_line()
        super().admit()

    def next_in_line(self) -> Sequence | None:
        line = (s for s in self.waiting.head(len(self.waiting)) if not self.is_barred(s))
        best = min(line, key=self.turn, default=None)
        if best is None:
            return None
        # A place is wasted on a prompt whose betters will fill this pass.
        ahead = [s for s in self.prefills() if self.turn(s) < self.turn(best)]
        return best if sum(map(self.work_left, ahead)) <= self.pace.target else None

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        standby = [s for s in self.running if s.rank[0] == STANDBY and s.id in self.tickets]
        if sequence.rank[0] != STANDBY and standby and self.would_fit(sequence, standby):
            return min(standby, key=lambda s: s.computed)
        return None

    def preempt(self, sequence: Sequence) -> None:
        super().preempt(sequence)
        if sequence.id not in self.tickets:  # Its answer has begun, and must not wait for ever.
            self.move(sequence, OWED)

    def split(self, decodes: list[Sequence], prefills: list[Sequence], left: int) -> list[int]:
        costs = self.pace.costs
        base = costs.predict([(s.computed, 1) for s in decodes])
        time = FILL * self.pace.target
        if not any(s.rank[0] != STANDBY for s in decodes):
            time = max(time, self.ttft / 10, 2 * base)
        time -= base
        left = min(left, max(2 * costs.largest, 32))

        counts = dict.fromkeys(prefills, 0)
        for sequence in sorted(prefills, key=self.turn):

            def price(count: int, start: int = sequence.computed) -> float:
                return costs.prices.of_piece(start, count)

            count = bisect_right(range(1, min(sequence.gap, left) + 1), time, key=price)
            if not any(counts.values()):
                count = max(count, min(sequence.gap, left, 4))
            if count:
                counts[sequence] = count
                time -= price(count)
                left -= count
        return _limit_scoring(prefills, list(counts.values()))
