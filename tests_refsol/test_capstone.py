"""Week 4, day 7: a whole module as an exercise, its tiers, and the report of a missed SLO."""

import random
from dataclasses import replace

import pytest

from support.invariants import CheckedRun, ask, overtakers
from tiny_llm_kit.capacity.arrivals import Arrival, at_rate
from tiny_llm_kit.capacity.generators import GENERATORS
from tiny_llm_kit.capacity.machines import MACHINES, Machine
from tiny_llm_kit.capacity.misses import RecordingEngine, Trial
from tiny_llm_kit.capacity.simulator import Run, SimulatedEngine, replay
from tiny_llm_kit.capacity.slos import Slos
from tiny_llm_kit.course import catch_up, history, reset
from tiny_llm_kit.course.exercises import State
from tiny_llm_kit.course.given_code import plan_update
from tiny_llm_kit.course.paths import REFERENCE
from tiny_llm_kit.course.solution import Solution
from tiny_llm_kit.course.syllabus import all_days
from tiny_llm_kit.grader.results import QUOTED, Job
from tiny_llm_kit.grader.supervisor import grade
from tiny_llm_kit.marking.restore import restore
from tiny_llm_kit.marking.shortcuts import copied_days
from tiny_llm_ref.timing import PassCosts

DAY = all_days()["w4d7"]
[SLO] = DAY.exercises
INHERITED = SLO.blank.replace(f"        {SLO.stub}\n", "")
OWN = (
    INHERITED.replace("    pace: Timing\n", "").replace("pace: Timing)", "pace)")
    + "\n\ndef helper():\n    return 1\n"
)
# A token takes 1 ms.
MACHINE = Machine(
    name="m", source="", per_pass=0.001, per_token=0.001, per_pair=0, per_transfer=0, kv_tokens=4096
)


def test_the_skeleton_and_its_history_have_nothing_of_the_design():
    code = SLO.split(SLO.blank)[1]
    assert len(code.strip().splitlines()) < 15
    for word in ("heapq", "postpone", "deadline", "patience"):
        assert word in SLO.answer.lower()
        assert word not in SLO.blank.lower()
        assert word not in repr(history.released()["slo.py"]).lower()


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("", State.BLANK),
        ("import math\n" + SLO.blank + "# A plan.\n", State.BLANK),
        (SLO.blank + "\n\nLIMIT = 3\n", State.BEGUN),
        (INHERITED, State.WRITTEN),
        ("class SloScheduler(:\n", State.WRITTEN),
    ],
    ids=range(5),
)
def test_a_modules_state(tmp_path, text, state):
    (tmp_path / "slo.py").write_text(text)
    assert SLO.state_in(tmp_path) == state


def test_no_command_but_reset_changes_their_design(blank, tmp_path):
    path = blank.root / "slo.py"
    catch_up.fill(blank.root, "w9d9")
    assert path.read_text() == SLO.blank
    path.write_text(OWN)
    update = plan_update(blank.folder)
    assert (update.edits, update.kept) == ([], [])
    handed_in = restore({"slo.py": OWN.encode()}, tmp_path / "marked")
    assert ((handed_in.root / "slo.py").read_text(), handed_in.flags) == (OWN, [])
    assert reset.reset(blank.folder, [e for task in DAY.tasks for e in task.exercises])[0] == [
        SLO.id
    ]
    assert path.read_text() == SLO.blank
    reset.undo(blank.folder, None)
    assert path.read_text() == OWN


def test_a_copy_of_the_reference_is_flagged(blank):
    assert copied_days(REFERENCE, [DAY], ())
    assert not copied_days(blank.root, [DAY], ())


def test_a_blank_scheduler_is_never_borrowed(blank):
    trace = ("--trace", "code", "--num-prompts", 20, "--machine", "a100-7b")
    done = blank.run("capacity", "--solution", "mine", "--scheduling-policy", "slo", *trace)
    assert done.returncode != 0
    assert "SloScheduler in src/tiny_llm/slo.py is not written yet" in " ".join(done.stderr.split())


def graded(text, *tasks):
    [result] = grade([Job(DAY.id, Solution(edits={SLO.id: text}), tasks, diagnose=False)])
    return result


@pytest.mark.slow
def test_week_3s_scheduler_gets_little_and_is_shown_why():
    result = graded(INHERITED, 1, 2, 3, 4, 5)
    assert result.score == 20
    assert [QUOTED in task.message for task in result.tasks.values()] == [0, 0, 1, 0, 0]


def test_no_tier_counts_while_an_invariant_is_broken():
    result = graded(SLO.text.replace("_limit_scoring(prefills, counts)\n", "counts\n"), 5)
    assert (result.score, result.tasks[5].message) == (
        0,
        "Capacity counts only once task 1 passes.",
    )


def test_a_scheduler_that_reads_the_future_fails():
    peeking = """
    def split(self, decodes, prefills, left):
        import sys
        run = sys._getframe(2).f_locals["self"]
        return super().split(decodes, prefills, min(left, 20 + len(run.asks[-1].prompt) // 10))
"""
    assert graded(INHERITED + peeking, 1).tasks[1].test == "test_plans_do_not_depend_on_the_future"


def test_a_scheduler_that_pauses_a_late_requests_answer_for_ever_fails():
    pausing = """
    def cut_piece(self, sequence, count):
        return sequence, count

    def seal(self, served):
        kept = [(s, n) for s, n in served if s.priority == ON_TIME or s.cached is None]
        return super().seal([PreemptingScheduler.cut_piece(self, *one) for one in kept or served])
"""
    text = SLO.text.replace("    def admit(", pausing[1:] + "\n    def admit(")
    task = graded(text, 1).tasks[1]
    assert task.test == "test_no_request_is_overtaken_after_30_times_its_ttft_target"
    assert "for its next token" in task.message


def trial(*arrivals, **settings):
    with Solution().active():
        engine = RecordingEngine(MACHINE, **{"max_num_batched_tokens": 40, **settings})
        slos = Slos(ttft_ms=200, itl_ms=50)
        return Trial(engine, [Arrival(*one) for one in arrivals], slos, stops_early=False)


@pytest.mark.parametrize(
    ("first", "settings", "cause"),
    [
        ((0, 10, 200), {"max_num_seqs": 1}, "waiting for a place under max_num_seqs"),
        ((0, 200, 200), {"num_blocks": 38, "max_num_batched_tokens": 256}, "waiting for pages"),
        ((0, 400, 1), {"enable_chunked_prefill": False}, "waiting for the pass that had already"),
        ((0, 10, 1), {}, "on their own chunks"),
    ],
)
def test_a_late_requests_wait_is_put_down_to_its_cause(first, settings, cause):
    run = trial(first, (0.202 if "num_blocks" in settings else 0.02, 400, 1), **settings)
    waits = run.waits_of(1)
    assert 1 in run.verdict.late
    assert sum(waits.values()) == pytest.approx(0.2)
    assert max(waits, key=waits.get).startswith(cause)


def test_chunks_of_a_prompt_that_was_late_anyway_are_told_apart():
    run = trial((0, 300, 1), (0, 300, 1), (5, 150, 1), (5, 150, 1))
    assert run.verdict.late == {0, 1, 3}
    assert run.waits_of(1)["behind chunks of other prompts that were late too"] > 0.15
    assert run.waits_of(3)["behind chunks of prompts that were not late"] > 0.1


def test_a_stall_is_explained_and_drawn():
    run = trial((0, 10, 30), (0.03, 100, 1), max_num_batched_tokens=200)
    [said] = run.summary()
    assert "1 waited for a pass that its chunks made too long. The max ITL was 102.00 ms" in said
    _, stream, prompt, _ = run.drawing()
    assert stream.endswith("stalled") and "#=" in stream
    assert abs(stream.count("!") - prompt.count("#")) <= 1 < stream.count("!")


def test_a_request_that_was_late_and_stalled_is_counted_once():
    run = trial((0, 300, 30), (0.32, 100, 1), max_num_batched_tokens=200)
    assert run.verdict.late == run.verdict.stalled == {0}
    [said] = run.summary()
    assert said.startswith("Late first tokens: 1.")


@pytest.mark.parametrize(
    ("is_scored", "cap"), [(True, 0), (False, 16)], ids=["scored", "capped chunks"]
)
def test_an_overdue_prompt_is_not_overtaken_when_its_chunks_leave_room(is_scored, cap):
    asks = [ask(0.033 * number, 64, 1) for number in range(560)]
    asks.insert(10, ask(0.3, 3000, 1, is_scored=is_scored))
    with Solution().active():
        run = CheckedRun("", asks, long_prefill_token_threshold=cap)
    assert run.times[10][0] > 15.3
    assert not list(overtakers(run))


def by_the_reference(machine, arrivals, slos):
    with Solution().active():
        return Trial(RecordingEngine(machine, **slos.as_settings), arrivals, slos).verdict


@pytest.mark.parametrize("seed", [0, 2])
def test_the_reference_is_not_misled_by_its_first_few_passes(seed):
    trace = [one._replace(answer=150) for one in GENERATORS["conversation"](20, seed)]
    slos = Slos(ttft_ms=2000, itl_ms=100)
    assert by_the_reference(MACHINES["a100-7b"], at_rate(trace, 7), slos).attainment >= slos.share


@pytest.mark.parametrize("jitter", [0.03, 0.15])
def test_the_reference_keeps_a_margin_for_passes_that_vary(jitter):
    machine = replace(MACHINES["a100-7b"], jitter=jitter)
    trace = [one._replace(answer=150) for one in GENERATORS["conversation"](100, 0)]
    verdict = by_the_reference(machine, at_rate(trace, 4), Slos(ttft_ms=2000, itl_ms=100))
    assert (verdict.is_whole, verdict.stalled) == (True, set())


def test_with_a_wide_margin_the_reference_still_follows_a_machine_that_speeds_up():
    fast = replace(MACHINE, jitter=0.12)
    run = Run([Arrival(0, 1, 400), Arrival(0.1, 3000, 1), Arrival(0.1, 3000, 1)])
    with Solution().active():
        slos = Slos(ttft_ms=1e6, itl_ms=50)
        engine = SimulatedEngine(replace(fast, per_token=0.002), **slos.as_settings)
        for now in replay(engine, run):
            if now > 3:
                engine.machine = fast
    spans = [(250, 1), (2500, 25)]  # Like its latest passes.
    assert engine.pacer.costs.predict(spans) == pytest.approx(fast.cost(spans), rel=0.1)


def test_a_postponed_prompt_does_not_hold_up_a_first_token_on_an_idle_machine():
    warm_up = [Arrival(time, 20 + 30 * time, 1) for time in range(5)]
    arrivals = [*warm_up, Arrival(9, 1500, 1), Arrival(9, 100, 1)]
    slos = Slos(ttft_ms=200, itl_ms=50, share=0.5)
    assert by_the_reference(MACHINE, arrivals, slos).late == {5}


def test_no_early_prediction_is_absurd():
    for seed in range(20):
        costs, draw = PassCosts(0.05), random.Random(seed)
        costs.observe([(0, 40)], MACHINE.cost([(0, 40)]))
        for _ in range(6):
            spans = [(draw.choice([0, 50]), draw.choice([1, draw.randint(2, 90)]))]
            costs.observe(spans, MACHINE.cost(spans))
            assert costs.predict([(50, 50)]) < 1
