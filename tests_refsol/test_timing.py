"""The costs that the `slo` policy learns."""

import random

import pytest

from tiny_llm_ref.timing import PassCosts, Prices, Timing

TRUE = Prices(fixed=0.004, piece=2e-4, token=8e-5, key=1e-7, pair=4e-9)
USUAL = [(900, 1), (1500, 1), (700, 800)]


def cost(spans, prices=TRUE):
    return prices.fixed + sum(prices.of_piece(*span) for span in spans)


def passes(count, seed=0):
    draw = random.Random(seed)
    for _ in range(count):
        decodes = [(draw.randrange(4000), 1) for _ in range(draw.randrange(30))]
        yield [*decodes, (draw.randrange(4000), draw.randint(300, 1000))]


def trained(count=30, costs=None, prices=TRUE):
    costs = costs or PassCosts(0.1)
    for spans in passes(count):
        costs.observe(spans, cost(spans, prices))
    return costs


def test_a_piece_is_priced_by_its_tokens_keys_and_pairs():
    assert Prices(9, 1000, 100, 10, 1).of_piece(5, 3) == 1000 + 300 + 50 + (6 + 7 + 8)


def test_before_any_pass_everything_is_free():
    costs = PassCosts(0.1)
    assert (costs.predict(USUAL), costs.largest, costs.last) == (0, 0, 0)


def test_the_prices_of_a_linear_machine_are_recovered():
    assert trained().prices == pytest.approx(TRUE, rel=1e-3)


def test_no_price_is_negative_whatever_the_timings():
    costs, draw = PassCosts(0.1), random.Random(0)
    for spans in passes(40):
        costs.observe(spans, draw.choice([0, 1e-4, 0.05, 0.1, 30]) * draw.random())
        assert all(price >= 0 for price in costs.prices)


def test_a_long_run_of_decodes_or_of_short_passes_does_not_evict_the_long_ones():
    costs = trained()
    for position in range(200):  # Both are memory-bound, so they are off the line.
        costs.observe([(position, 1)], 0.012)
        costs.observe([(0, 9)], 0.012)
    assert costs.predict(USUAL) == pytest.approx(cost(USUAL), rel=0.02)


def test_it_follows_a_machine_that_slows_down():
    slower = Prices(*(3 * price for price in TRUE))
    costs = trained(64, trained(64), slower)
    # No pass is short any more, so the few old short ones stay in their window.
    assert costs.predict(USUAL) == pytest.approx(3 * cost(USUAL), rel=0.05)


def test_a_first_pass_that_compiled_its_kernels_is_left_out():
    costs = PassCosts(0.1)
    costs.observe([(0, 20)], 0.5)
    assert trained(8, costs).prices == pytest.approx(TRUE, rel=1e-3)


class Stream:
    """One request's passes of 10 ms, under a `Timing`."""

    def __init__(self):
        self.now = 0
        self.costs = Timing(0.1, lambda: self.now).costs

    def measured(self, pause, span):
        self.now += pause + 0.01
        self.costs.observe([span], 0.01)
        return pytest.approx(self.costs.last)


def test_the_pause_between_two_passes_of_a_stream_counts_but_idle_time_does_not():
    stream = Stream()
    assert stream.measured(60, (0, 20)) == 0.01
    assert stream.measured(0.003, (20, 1)) == 0.013
    assert stream.measured(60, (0, 7)) == 0.013  # A new request: the usual pause is assumed.
    assert stream.measured(0.001, (7, 1)) == 0.011


def test_an_unusual_pause_is_a_delay_and_not_a_cost():
    stream = Stream()
    for position in range(4):
        stream.measured(0.002, (position, 1))
    stream.now += 0.002
    assert stream.costs.delay() == 0
    stream.now += 0.03
    assert stream.costs.delay() == pytest.approx(0.03)
    assert stream.measured(0, (4, 1)) == 0.012


def test_a_caller_that_stops_stepping_for_a_while_costs_at_most_half_the_target():
    stream = Stream()
    stream.measured(0, (0, 20))
    assert stream.measured(60, (20, 1)) == 0.06
    assert stream.measured(0, (21, 1)) == 0.01
