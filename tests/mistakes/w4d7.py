"""Week 4, day 7: a scheduler of your own design.

Good designs make different plans, so each probe asks only what all of them must agree on.
"""

import re
import statistics
from dataclasses import replace
from functools import partial
from itertools import pairwise

from mistakes.pinned import pinned
from support.invariants import ITL, MACHINE, CheckedRun, ask, endless_overload, overtakers
from tiny_llm_kit.grader.checks import CheckError
from tiny_llm_kit.grader.mistakes import Mistake, outcome


def broken_by(asks, **settings):
    """Return the invariant that a run breaks, without the figures that depend on the design."""
    try:
        CheckedRun("", asks, **settings)
    except CheckError as error:
        return re.sub(r"[\d.,]+", "", str(error).partition(" s: ")[2])
    return "none"


def walkthrough():
    """Three requests on an idle machine, which every good design serves within their SLOs."""
    run = CheckedRun("Three requests", [ask(0, 40, 12), ask(0.02, 60, 4), ask(1, 200, 2)])
    yield "The lengths of the answers", [len(times) for times in run.times]
    yield "Whether each first token is on time", [run.is_on_time(request) for request in range(3)]


def budget():
    """The invariant that breaks, for three prompts at once and a token budget of 24."""
    return broken_by([ask(0, length) for length in (20, 21, 22)], max_num_batched_tokens=24)


def scoring():
    """The invariant that breaks, for a prompt of 400 tokens whose log probabilities are wanted."""
    return broken_by([ask(0, 300), ask(1, 400, is_scored=True)], target_itl_ms=500)


def lone_long_prompt():
    """The invariant that breaks, for a prompt that cannot be on time even on an idle machine."""
    return broken_by([ask(0, 20), ask(0.5, 90), ask(1, 2000)])


def abort():
    """What happens when a request is removed before it has run."""
    return outcome(broken_by, [ask(0, 20, aborts=0), ask(1, 20)])


def starvation():
    """Whether a long prompt is still overtaken after 30 times its TTFT target."""
    return any(overtakers(endless_overload()))


def stalls_beside(streams, prompts, machine=MACHINE, by=1):
    """Say whether most passes that have both decodes and chunks take over `by` ITL targets."""
    asks = [ask(0.02 * number, 8 + number % 5, 100) for number in range(streams)]
    asks += [ask(0.02 * streams + 0.1 + 0.3 * n, length, 1) for n, length in enumerate(prompts)]
    run = CheckedRun("", asks, machine, max_tokens=100, target_ttft_ms=20_000)
    times = [
        end - start
        for (start, pieces), (end, _) in pairwise(run.plans)
        if min(n for _, _, n in pieces) == 1 and any(request >= streams for request, _, _ in pieces)
    ]
    return bool(times) and statistics.median(times) > by * ITL


def one_stream():
    """Whether most passes are far over the ITL target, for one stream and four long prompts."""
    return stalls_beside(1, [1000] * 4, by=1.5)


def many_streams():
    """Whether 30 streams stall in most passes, beside prompts of 200 tokens."""
    return stalls_beside(30, [200] * 2, replace(MACHINE, per_piece=3e-4))


def deep_chunks():
    """Whether one stream stalls in most passes, beside a prompt whose attention is expensive."""
    return stalls_beside(1, [1500], replace(MACHINE, per_pair=1e-6))


def behind_a_long_prompt():
    """Whether short prompts are on time, just after one that cannot be."""
    asks = [ask(0, 20), ask(0.5, 90), ask(1, 3000)]
    asks += [ask(1.01 + 0.1 * number, 50 + number) for number in range(4)]
    run = CheckedRun("", asks, max_num_batched_tokens=128)
    return all(run.is_on_time(request) for request in range(3, 7))


mistake = partial(Mistake, "w4d7.SloScheduler")
MISTAKES = [
    mistake(
        "budget_for_each",
        {"            left -= count\n": ""},
        budget,
        "each prefill may use all that is left of the token budget",
        "What is left for the second prefill, once the first has its chunk?",
    ),
    mistake(
        "scoring_not_limited",
        {"return _limit_scoring(prefills, counts)": "return counts"},
        scoring,
        "the chunks' sizes do not go through `_limit_scoring`",
        "What does `Scheduler.split` do last?",
    ),
    mistake(
        "idle_while_one_waits",
        {" or not self.running:": ":", "is_needed = sum(": "is_needed = self.running and sum("},
        lone_long_prompt,
        "a request is held back even though nothing else would run",
        "Who gains if the machine is idle?",
    ),
    mistake(
        "late_requests_dropped",
        {"self.waiting.add(sequence)": "del self.sequences[sequence.id]"},
        lone_long_prompt,
        "a request that cannot be on time is dropped",
        "What does the contract promise to a request that is late?",
    ),
    mistake(
        "abort_forgotten",
        {"        self._arrived.pop(request, None)\n": ""},
        abort,
        "your own records still have a request after `remove`",
        "Does every request get as far as its first token?",
    ),
    mistake(
        "starvation",
        {"PATIENCE = 30 ": "PATIENCE = 3000 "},
        starvation,
        "new arrivals can go ahead of a request for as long as they keep coming",
        "What changes for a request as its wait nears 30 times its TTFT target?",
    ),
    mistake(
        "chunks_fill_the_budget",
        {"self._time_allowed(seconds) - costs.delay()": "math.inf"},
        one_stream,
        "chunks are too large for the ITL target, even beside one stream",
        "How long does a stream wait for its next token, if its pass has such a chunk?",
    ),
    mistake(
        "decodes_are_free",
        {
            "seconds, allowed = self._decode_time(decodes),": "seconds, allowed = 0,",
            "return self.pace.target / self._margin": "return self.pace.target / 1.02",
        },
        many_streams,
        "the chunks get the whole ITL target, as if the decodes took no time",
        "What else is in the pass?",
    ),
    mistake(
        "depth_ignored",
        {
            "of_piece, sequence.computed)": "of_piece, 0)",
            "return self.pace.target / self._margin": "return self.pace.target / 1.02",
        },
        deep_chunks,
        "a chunk is priced as if it were at the start of its prompt",
        "How many keys does a token attend to, late in a long prompt?",
    ),
    mistake(
        "strictly_in_order",
        {"            self._postpone_the_hopeless()": "            pass"},
        behind_a_long_prompt,
        "one long prompt makes the short ones behind it late",
        "How many requests meet their SLOs in that order, and how many could?",
    ),
]

HARMLESS = {}

MISTAKES = pinned(MISTAKES)
