"""Run day 7's scheduler on a small simulated machine, and check every plan that it makes."""

import random
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from support.seeds import seed_for
from tiny_llm_kit.capacity.machines import Machine
from tiny_llm_kit.capacity.simulator import SimulatedEngine
from tiny_llm_kit.grader.checks import llm, require
from tiny_llm_kit.plan import MOST_SCORED

TTFT, ITL = 0.5, 0.05
# A pass within the ITL target has about 90 tokens.
MACHINE = Machine(
    name="a small machine",
    source="made up",
    per_pass=0.004,
    per_token=5e-4,
    per_pair=1e-8,
    per_transfer=0,
    kv_tokens=8192,
)
MOST_PASSES = 20_000


class Ask(NamedTuple):
    """A request. The engine removes it after `answer` tokens, or at the time `aborts`."""

    time: float
    prompt: list[int]
    answer: int = 2
    aborts: float | None = None
    is_scored: bool = False


def ask(time, length, answer=2, **others):
    """Return a request whose prompt shares no prefix with one of another time or length."""
    return Ask(time, [round(time * 1e6) + length] * length, answer, **others)


def crowd(count, seconds, stream=0, longest=120):
    """Return requests at random times. Half of them begin with one of two shared prefixes."""
    draw = random.Random(seed_for(stream))
    asks = []
    for time in sorted(draw.uniform(0, seconds) for _ in range(count)):
        prefix = [draw.randrange(2)] * draw.choice([0, 24])
        own = [draw.randrange(2, 1000) for _ in range(draw.randint(1, longest))]
        asks.append(Ask(time, prefix + own, draw.randint(1, 12)))
    return asks


def next_token(history):
    return history % 1000


def extended(history, token):
    """Stand in for a position's key and value, which depend on every token up to it."""
    return (history * 1_000_003 + token + 1) % (2**61 - 1)


class CheckedRun:
    """`times` has each request's token times, and `plans` each pass's start and its pieces."""

    def __init__(self, what, asks, machine=MACHINE, max_tokens=12, **settings):
        targets = {"target_ttft_ms": 1000 * TTFT, "target_itl_ms": 1000 * ITL}
        settings = {"scheduling_policy": "slo", "block_size": 8, **targets, **settings}
        self.engine = SimulatedEngine(machine, **settings)
        self.what, self.asks, self.max_tokens = what, asks, max_tokens
        self.scheduler, self.settings = self.engine.scheduler, self.engine.settings
        self.times, self.plans = [[] for _ in asks], []
        self.live = {}  # For each request under way: the right key of each known token.
        self.pool = {}  # By KV slot.
        self._run()

    def require(self, holds, otherwise):
        if not holds:
            require(False, f"{self.what}, at {self.engine.now:.2f} s: {otherwise}")

    def _run(self):
        engine, to_come = self.engine, deque(enumerate(self.asks))
        while to_come or self.live:
            if not self.live:
                engine.now = max(engine.now, to_come[0][1].time)
            while to_come and to_come[0][1].time <= engine.now:
                self._add(*to_come.popleft())
            self._abort()
            if self.live:
                self._step()
            self.require(len(self.plans) < MOST_PASSES, f"{MOST_PASSES:,} passes did not end it.")
        pages = self.scheduler.pages
        lost = pages.num_blocks - pages.available
        self.require(not lost, f"every request has ended, but pages are still held: {lost}.")
        self.require(not self.scheduler.schedule().pieces, "a request that has ended still runs.")

    def _add(self, request, one):
        keys = [0]
        for token in one.prompt:
            keys.append(extended(keys[-1], token))
        self.live[request] = keys[1:]
        limit = len(one.prompt) + self.max_tokens
        new = llm.sequence.Sequence(request, list(one.prompt), limit, is_scored=one.is_scored)
        self.scheduler.add(new)

    def _abort(self):
        for request in list(self.live):
            aborts = self.asks[request].aborts
            if aborts is not None and aborts <= self.engine.now:
                self._remove(request)

    def _remove(self, request):
        del self.live[request]
        self.scheduler.remove(request)

    def _step(self):
        engine, plan = self.engine, self.scheduler.schedule()
        self._check_limits(plan)
        sampled = self._forward(plan)
        spans = [(piece.start, len(piece.tokens)) for piece in plan.pieces]
        self.plans.append((engine.now, [(p.request, p.start, len(p.tokens)) for p in plan.pieces]))
        seconds = engine.machine.cost(spans)
        engine.now += seconds
        engine.pacer.costs.observe(spans, seconds)
        self.scheduler.commit(plan, sampled)
        for request, token in sampled.items():
            self.live[request].append(extended(self.live[request][-1], token))
            self.times[request].append(engine.now)
            if len(self.times[request]) == self.asks[request].answer:
                self._remove(request)

    def _check_limits(self, plan):
        settings, running = self.settings, len(self.scheduler.running)
        gone = sorted(self.live.keys() - self.scheduler.sequences.keys())
        self.require(not gone, f"the scheduler has dropped the unfinished requests {gone}.")
        self.require(plan.pieces, f"the plan is empty, with unfinished requests: {len(self.live)}.")
        self.require(
            plan.size <= settings.budget,
            f"a plan has {plan.size} tokens, and the token budget is {settings.budget}.",
        )
        self.require(
            max(running, len(plan.pieces)) <= settings.seats,
            f"{max(running, len(plan.pieces))} are running, and the limit is {settings.seats}.",
        )
        scored = 0
        for piece in plan.pieces:
            self.require(piece.request in self.live, f"request {piece.request} ran after its end.")
            self.require(piece.tokens, f"request {piece.request} has a piece with no tokens.")
            if self.asks[piece.request].is_scored and len(piece.tokens) > 1:
                scored += len(piece.tokens)
        self.require(
            scored <= MOST_SCORED,
            f"a pass scores {scored} prompt tokens, and `_limit_scoring` allows {MOST_SCORED}.",
        )

    def _forward(self, plan):
        """Write every piece's keys, and then read each request's whole context, as a layer does."""
        size, sampled = self.settings.block_size, {}
        for piece in plan.pieces:
            keys, name = self.live[piece.request], f"request {piece.request}"
            self.require(len(piece.table) * size >= piece.end, f"{name} has too few pages.")
            key = keys[piece.start - 1] if 0 < piece.start <= len(keys) else 0
            for position, token in enumerate(piece.tokens, piece.start):
                key = extended(key, token)
                self.pool[piece.table[position // size], position % size] = key
        for piece in plan.pieces:
            keys, name = self.live[piece.request], f"request {piece.request}"
            self.require(
                piece.samples == (piece.end == len(keys)),
                f"a piece of {name} must sample if, and only if, it ends at its last known token.",
            )
            if piece.samples:
                read = [self.pool.get((piece.table[p // size], p % size)) for p in range(piece.end)]
                wrong = next((p for p, key in enumerate(keys) if read[p] != key), None)
                self.require(
                    wrong is None,
                    f"{name} would get a wrong token. Its position {wrong} was never computed, "
                    "was computed from a wrong token, or has been overwritten.",
                )
                sampled[piece.request] = next_token(keys[-1])
        return sampled

    def plans_before(self, time):
        return [plan for plan in self.plans if plan[0] < time]

    def is_on_time(self, request):
        return self.times[request][0] <= self.asks[request].time + TTFT

    def max_itl(self, request):
        times = self.times[request]
        return max(later - earlier for earlier, later in pairwise(times))


def overtakers(run, patience=30):
    """Yield each request that waited past the bound, with a later one that went before it."""
    for request, one in enumerate(run.asks):
        bound, first = one.time + patience * TTFT, run.times[request][0]
        for other, later in enumerate(run.asks):
            if later.time > bound and run.times[other][0] < first:
                yield request, other


def paused_for_newcomers(run, patience=30):
    """Yield each request whose answer paused past the bound, with a later one that went first."""
    for request, times in enumerate(run.times):
        for earlier, later in pairwise(times):
            if later > (bound := earlier + patience * TTFT):
                for other, one in enumerate(run.asks):
                    if one.time > bound and run.times[other][0] < later:
                        yield request, other


def overload_with_answers():
    """A burst that makes some requests late, and then short ones that never leave a pass free."""
    asks = [ask(0.001 * number, 100, 12) for number in range(16)]
    asks += [ask(0.02 + 0.07 * number, 100, 8) for number in range(280)]
    return CheckedRun("A burst, and then a stream of short requests", asks, max_num_seqs=16)


def endless_overload():
    """One long prompt, early in a stream of short ones that come a little too fast."""
    asks = [ask(0.033 * number, 64, 1) for number in range(560)]
    asks.insert(10, ask(asks[9].time + 0.001, 1500, 1))
    what = "A prompt of 1,500 tokens in a stream of short ones"
    return CheckedRun(what, asks, max_num_batched_tokens=64)
