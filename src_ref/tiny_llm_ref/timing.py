"""What a scheduler with deadlines knows of time: a clock, and the costs of the passes so far."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .pacing import Pacer, Span

WINDOW = 16
FEWEST_CHUNKS = 4


class Prices(NamedTuple):
    """The seconds that a pass with a chunk takes: `fixed`, and then so many for each of the rest.

    A key is a cached position that a piece reads. Week 3's cost model leaves that to the pairs, but
    a decode reads each key for one pair, while a chunk's tokens share the read.
    """

    fixed: float = 0
    piece: float = 0
    token: float = 0
    key: float = 0
    pair: float = 0

    def of_piece(self, start: int, count: int) -> float:
        """Return what a piece of `count` tokens, from position `start` on, adds to a pass."""
        pairs = count * start + count * (count + 1) // 2
        return self.piece + count * self.token + start * self.key + pairs * self.pair


class PassCosts:
    """Fits `prices` to the passes that have been timed. They are all 0 before the first.

    A pass's time is not linear in its tokens, since a small pass is memory-bound. So the fit is
    made to be most accurate for passes of about `target` seconds.

    With a `clock`, a pass's time includes the usual pause before it, in which a server sends tokens
    and takes requests, since that is a part of the ITL too.
    """

    def __init__(self, target: float, clock: Callable[[], float] | None = None) -> None:
        self.target = target
        self.largest = 0  # The most tokens in any pass that has been timed.
        self.last = 0.0  # The seconds that the latest pass took.
        # A window for each kind of pass, so that a run of one kind cannot evict the others.
        self._long: deque[list[float]] = deque(maxlen=4 * WINDOW)
        self._short: deque[list[float]] = deque(maxlen=WINDOW)
        self._decodes: deque[list[float]] = deque(maxlen=WINDOW)
        self._prices: Prices | None = Prices()
        self._clock = clock
        self._pauses: deque[float] = deque(maxlen=WINDOW)
        self._usual_pause = self._ended = 0.0
        self._next_decode: Span | None = None  # What would follow the latest pass's first piece.

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        """Record a pass that has just ended."""
        self._time_the_pause(spans, seconds)
        seconds += self._usual_pause
        pieces, tokens, keys, pairs = len(spans), 0, 0, 0
        for start, count in spans:
            tokens += count
            keys += start
            pairs += count * start + count * (count + 1) // 2
        if tokens == pieces:  # Such a pass has two prices of its own, and tells us that of a key.
            self._decodes.append([0, 0, 0, keys, pairs, 1, pieces, seconds])
        else:
            window = self._long if seconds > self.target / 2 else self._short
            window.append([1, pieces, tokens, keys, pairs, 0, 0, seconds])
        self.largest = max(self.largest, tokens)
        self.last = seconds
        self._prices = None

    def delay(self) -> float:
        """Return how much longer than usual it is since the latest pass, as when the pool grows."""
        if not self._clock:
            return 0
        return max(round(self._clock() - self._ended - self._usual_pause, 6), 0)

    def _time_the_pause(self, spans: Sequence[Span], seconds: float) -> None:
        """Measure the pause if a stream goes on from the last pass, so the engine was not idle."""
        if self._clock and spans:
            now = self._clock()
            if spans[0] == self._next_decode:
                self._pauses.append(max(round(now - seconds - self._ended, 6), 0))
                self._usual_pause = min(statistics.median_low(self._pauses), self.target / 2)
            self._ended, self._next_decode = now, (sum(spans[0]), 1)

    @property
    def prices(self) -> Prices:
        if self._prices is None:
            passes = np.array([*self._long, *self._short, *self._decodes])
            # So few chunks cannot tell the prices apart. If `fixed` or `piece` came out too high,
            # no chunk would seem to fit in a pass, and so none would run to correct them.
            if len(self._long) + len(self._short) < FEWEST_CHUNKS:
                passes[:, :2] = 0
            self._prices = _fit(passes, self.target)
        return self._prices

    def predict(self, spans: Sequence[Span]) -> float:
        prices = self.prices
        return prices.fixed + sum(prices.of_piece(start, count) for start, count in spans)


def _fit(passes: np.ndarray, target: float) -> Prices:
    work, seconds = passes[:, :-1], np.maximum(passes[:, -1], 1e-9)
    # Errors are relative, so that a slow outlier counts little, and so does a short pass.
    weights = np.minimum(seconds / target, 1) ** 2 / seconds
    fitted = _non_negative_fit(work * weights[:, None], seconds * weights)
    # A long pass that took over twice its prediction was held up, as by compiling a kernel.
    is_usual = seconds <= np.maximum(2 * work @ fitted, target)
    if is_usual.any() and not is_usual.all():
        weights *= is_usual
        fitted = _non_negative_fit(work * weights[:, None], seconds * weights)
    # Rounding hides the last bits, in which one machine's LAPACK differs from another's.
    return Prices(*(float(f"{price:.3e}") for price in fitted[:5]))


def _non_negative_fit(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Solve by least squares, and leave out the most negative column until none is negative."""
    scale = np.linalg.norm(rows, axis=0) + 1e-30
    # A column of zeros would get its rounding error as a price.
    in_use = np.where(rows.any(axis=0), 1.0, 0.0)
    while True:
        solved = np.linalg.lstsq(rows / scale * in_use, wanted, rcond=1e-8)[0] * in_use
        if solved.min() >= 0:
            return np.asarray(solved / scale)
        in_use[solved.argmin()] = 0


class Timing(Pacer):
    """The `pace` of the `slo` policy: week 3's pacer, with a `clock` in seconds and finer costs."""

    costs: PassCosts  # type: ignore[assignment]

    def __init__(self, target: float, clock: Callable[[], float], *, stretch: float = 1.25) -> None:
        super().__init__(target, stretch=stretch)
        self.costs = PassCosts(target, clock)
        self.clock = clock
