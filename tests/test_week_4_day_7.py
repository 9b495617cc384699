"""Week 4, day 7: a scheduler of your own design."""

import itertools
import random

from support import oracle
from support.greedy import clear_prompt
from support.inputs import tiny
from support.invariants import (
    TTFT,
    CheckedRun,
    ask,
    crowd,
    endless_overload,
    overload_with_answers,
    overtakers,
    paused_for_newcomers,
)
from support.seeds import seed_for
from support.tiers import Invariants, require_tier
from tiny_llm_kit.grader.checks import expect, grades, llm, require
from tiny_llm_kit.types import SamplingParams

invariant = Invariants()

# Task 1. A `CheckedRun` checks the limits, the pages and the tokens in every pass.


@grades("SloScheduler")
@invariant
def test_a_few_requests_get_their_answers():
    CheckedRun("One request", [ask(0, 5, 3)])
    CheckedRun("A prompt of one token", [ask(0, 1, 12)])
    CheckedRun("Six requests, with time to spare", crowd(6, 10))


@grades("SloScheduler")
@invariant
def test_the_token_budget_and_the_running_limit_hold():
    CheckedRun("30 requests, with a token budget of 24", crowd(30, 1), max_num_batched_tokens=24)
    CheckedRun("30 requests, with max_num_seqs=3", crowd(30, 0.5, 1), max_num_seqs=3)
    CheckedRun("5 requests, with max_num_seqs=1", crowd(5, 0.1, 2), max_num_seqs=1)


@grades("SloScheduler")
@invariant
def test_a_pool_that_is_too_small_for_everyone_still_gives_right_tokens():
    CheckedRun("40 requests, in a pool of 24 pages", crowd(40, 1, 3), num_blocks=24)
    short = [ask(0, length, 12) for length in range(2, 10)]
    CheckedRun("8 answers that outgrow a pool of 4 pages", short, num_blocks=4)


@grades("SloScheduler")
@invariant
def test_every_request_finishes_even_if_no_target_can_be_met():
    CheckedRun("60 requests at once", crowd(60, 0.01, 4))
    CheckedRun("A prompt that alone takes twice the TTFT target", [ask(0, 20), ask(1, 2000)])
    CheckedRun("An ITL target that no pass can meet", crowd(10, 0.2, 5, 40), target_itl_ms=1)


@grades("SloScheduler")
@invariant
def test_a_request_may_be_removed_at_any_time():
    draw = random.Random(seed_for(6))
    asks = [
        one._replace(aborts=one.time + draw.choice([0, 0.05, 0.3, 1, 100]))
        for one in crowd(60, 1, 6)
    ]
    run = CheckedRun("60 requests, most of which are aborted", asks, max_num_seqs=8)
    run.scheduler.remove(0)  # The engine may remove a request that has already ended.


@grades("SloScheduler")
@invariant
def test_a_pass_scores_a_limited_number_of_prompt_tokens():
    asks = [ask(0, 300), ask(1, 400, is_scored=True), ask(1, 200, is_scored=True)]
    CheckedRun("Two prompts whose log probabilities are wanted", asks, target_itl_ms=500)


@grades("SloScheduler")
@invariant
def test_no_request_is_overtaken_after_30_times_its_ttft_target():
    run = endless_overload()
    for request, other in overtakers(run):
        waited = (run.asks[other].time - run.asks[request].time) / TTFT
        require(
            False,
            f"{run.what}: request {other} arrived when request {request} had waited {waited:.1f} "
            "times its TTFT target, and still got its first token earlier.",
        )
    run = overload_with_answers()
    for request, other in paused_for_newcomers(run):
        require(
            False,
            f"{run.what}: request {request} had begun its answer, and then waited "
            f"{run.max_itl(request) / TTFT:.1f} times its TTFT target for its next token. Request "
            f"{other} arrived after 30 of those, and still got a token earlier.",
        )


@grades("SloScheduler")
@invariant
def test_plans_do_not_depend_on_the_future():
    asks = [one._replace(answer=6) for one in crowd(30, 1, 7)]
    run = CheckedRun("30 requests", asks)
    later = [ask(one.time, 200) for one in asks[15:]]
    longer = [one._replace(answer=6 + number % 2 * 6) for number, one in enumerate(asks)]
    for what, other, until in [
        ("The same requests again", asks, float("inf")),
        ("The same first 15 requests, and then others", asks[:15] + later, asks[15].time),
        ("The same prompts with longer answers", longer, min(times[-1] for times in run.times)),
    ]:
        got, want = CheckedRun(what, other).plans_before(until), run.plans_before(until)
        require(
            got == want,
            f"{what}: the plans differ before anything that a scheduler may know does. Does yours "
            "use the real time, random numbers, state from an earlier run, or the simulator?",
        )


@grades("SloScheduler")
@invariant
def test_the_real_engine_gives_the_right_tokens():
    model, tokenizer = tiny()
    ticks = itertools.count()
    engine = llm.engine.Engine(
        model,
        tokenizer,
        ops=model.ops,
        clock=lambda: next(ticks) / 1000,
        scheduling_policy="slo",
        max_num_batched_tokens=16,
        block_size=4,
        num_blocks=16,
        max_model_len=32,
    )
    prompts = [clear_prompt(length) for length in (21, 3, 12)]
    got = [one.tokens for one in engine.generate(prompts, SamplingParams(3, ignore_eos=True))]
    want = [oracle.tiny().greedy(tokens, 3) for tokens in prompts]
    expect(got, want, "The engine's tokens for three prompts", axes="request, token")


# Tasks 2 to 5. Each workload is a test of its own, since a time limit is for one test.


def tier(task, workload):
    @grades("SloScheduler", task=task)
    def test():
        invariant.require_all()
        require_tier(task, workload)

    return test


test_chat_beats_unchunked_prefill = tier(2, "chat")
test_code_beats_unchunked_prefill = tier(2, "code")
test_documents_beat_unchunked_prefill = tier(2, "documents")

test_chat_matches_the_best_fixed_budget = tier(3, "chat")
test_code_matches_the_best_fixed_budget = tier(3, "code")
test_documents_match_the_best_fixed_budget = tier(3, "documents")

test_chat_is_well_above_any_fixed_budget = tier(4, "chat")
test_code_is_well_above_any_fixed_budget = tier(4, "code")
test_documents_are_well_above_any_fixed_budget = tier(4, "documents")

test_chat_is_near_the_reference = tier(5, "chat")
test_code_is_near_the_reference = tier(5, "code")
test_documents_are_near_the_reference = tier(5, "documents")
