"""The engine's loop without a model: the real scheduler plans, and a cost model moves the clock."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, ClassVar

from ..bench.trace import Pass
from ..course.solution import NAME
from ..engine_settings import EngineSettings
from ..plan import Plan
from .arrivals import Arrival, prompt_tokens
from .machines import Machine

ANSWER_TOKEN = 0  # The only token that the simulated model ever samples.


def solution(module: str) -> Any:
    return import_module(f"{NAME}.{module}")


@dataclass
class Run:
    """What has happened to each of `arrivals`, by its index. Times are in seconds."""

    arrivals: Sequence[Arrival]
    token_times: list[list[float]] = field(init=False)
    first_scheduled: dict[int, float] = field(default_factory=dict)
    ended: list[int] = field(default_factory=list)  # In the order in which they ended.
    passes: list[Pass] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.token_times = [[] for _ in self.arrivals]


# A way of serving. It fills in the run, and yields the time after each pass, so that its caller
# can stop it early.
Policy = Callable[[Machine, Run], Iterator[float]]


class SimulatedEngine:
    """A scheduler and its pacer, made as `Engine` makes them, with a clock that starts at 0."""

    def __init__(self, machine: Machine, scheduler: Any = None, **settings: Any) -> None:
        chosen = EngineSettings(**{"max_num_seqs": machine.max_num_seqs, **settings})
        filled = chosen.for_device(is_gpu=machine.is_gpu)
        blocks = chosen.num_blocks or machine.kv_tokens // chosen.block_size
        self.machine, self.now = machine, 0.0
        self._noise = random.Random(0)
        self.settings = replace(filled, num_blocks=blocks)
        features = solution("features")
        self.pacer = features.pacer_for(chosen, filled, lambda: self.now)
        base = scheduler or solution("pressure").PreemptingScheduler
        pages = solution("prefix_cache").PrefixCache(blocks, chosen.block_size)
        self.scheduler = features.scheduler_for(base, filled, None)(pages, filled, self.pacer)

    def step(self) -> Plan:
        """Schedule one pass, move the clock to its end, and commit it."""
        plan: Plan = self.scheduler.schedule()
        if not (plan.pieces or plan.moves):
            count = len(self.scheduler.sequences)
            raise RuntimeError(f"the scheduler planned nothing for {count} requests")
        spans = [(piece.start, len(piece.tokens)) for piece in plan.pieces]
        seconds = self.machine.cost(spans)
        if jitter := self.machine.jitter:
            seconds *= self._noise.lognormvariate(-(jitter**2) / 2, jitter)  # Its mean is 1.
        self.now += seconds
        if self.pacer:
            self.pacer.costs.observe(spans, seconds)
        sampled = {piece.request: ANSWER_TOKEN for piece in plan.pieces if piece.samples}
        self.scheduler.commit(plan, sampled)
        return plan


def serve(
    engine: SimulatedEngine, arrivals: Iterable[tuple[float, Any]]
) -> Iterator[tuple[float, Plan]]:
    """Add each sequence at its time, and step until all have ended. Yield each start and plan."""
    scheduler, to_come = engine.scheduler, iter(arrivals)
    coming = next(to_come, None)
    while coming or scheduler.sequences:
        if coming and not scheduler.sequences:
            engine.now = max(engine.now, coming[0])
        while coming and coming[0] <= engine.now:
            _add(engine, coming[1])
            coming = next(to_come, None)
        start = engine.now
        yield start, engine.step()


def _add(engine: SimulatedEngine, sequence: Any) -> None:
    room = engine.scheduler.pages.num_blocks * engine.settings.block_size
    if sequence.limit - 1 > room:
        raise ValueError(
            f"request {sequence.id + 1} may reach {sequence.limit:,} tokens, and the KV cache of "
            f"{engine.machine.name} holds {room:,}"
        )
    engine.scheduler.add(sequence)
    if sequence.saved:  # Another machine has sent its keys and values.
        engine.scheduler.mark_saved(sequence.id, sequence.saved, 0)


def sequence_maker(arrivals: Sequence[Arrival]) -> Callable[[int], Any]:
    """Return a function from a request's number to a new `Sequence` for it.

    Every request has the same `max_tokens`, and ends as if by EOS at its answer's length. So the
    scheduler cannot know how long an answer will be.
    """
    new, max_tokens = solution("sequence").Sequence, max(arrival.answer for arrival in arrivals)
    return lambda n: new(n, prompt_tokens(n, arrivals[n]), arrivals[n].prompt + max_tokens)


def replay(engine: SimulatedEngine, run: Run) -> Iterator[float]:
    """Submit each request when it arrives, and step until all have ended. Yield after each pass."""
    make = sequence_maker(run.arrivals)
    return answer(engine, run, ((arrival.time, make(n)) for n, arrival in enumerate(run.arrivals)))


def answer(
    engine: SimulatedEngine, run: Run, arrivals: Iterable[tuple[float, Any]], machine: int = 0
) -> Iterator[float]:
    """Serve sequences, and record their tokens. Machine 1 gets prompts that are prefilled."""
    for start, plan in serve(engine, arrivals):
        end, prefilled, decoded = engine.now, 0, 0
        for number, tokens, _, _, samples, _ in plan.pieces:
            times = run.token_times[number]
            if (times or machine) and len(tokens) == 1:
                decoded += 1
            else:
                prefilled += len(tokens)
                run.first_scheduled.setdefault(number, start)
            if samples:
                times.append(end)
                if len(times) == run.arrivals[number].answer:
                    run.ended.append(number)
                    engine.scheduler.remove(number)
        run.passes.append(Pass(start, end, prefilled, decoded, machine))
        yield end


@dataclass(frozen=True)
class OneEngine:
    """A `Policy` that can be pickled. `machines` is how many machines a policy uses."""

    settings: Mapping[str, Any]
    scheduler: Any = None
    machines: ClassVar[int] = 1

    def __call__(self, machine: Machine, run: Run) -> Iterator[float]:
        return replay(SimulatedEngine(machine, self.scheduler, **self.settings), run)


def engine_with(scheduler: Any = None, **settings: Any) -> OneEngine:
    """Return the policy of one engine that has these settings."""
    return OneEngine(settings, scheduler)
