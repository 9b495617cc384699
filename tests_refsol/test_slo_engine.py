"""`scheduling_policy="slo"` in the real engine, the server and the cluster."""

import math
import random
import statistics
from itertools import pairwise

import pytest

from helpers.engines import TimedRunner, TokenRunner, check_pages
from helpers.serving import answer_to, serving
from support.inputs import prompt
from tiny_llm_kit.cluster import Cluster, Layout
from tiny_llm_kit.course.solution import Solution
from tiny_llm_kit.engine_settings import ON_CPU, ON_GPU, EngineSettings
from tiny_llm_ref import SamplingParams
from tiny_llm_ref.engine import Engine
from tiny_llm_ref.pressure import PreemptingScheduler
from tiny_llm_ref.timing import Timing

SLO = {"scheduling_policy": "slo"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *[
            (SLO | {"target_ttft_ms": bad}, "target_ttft_ms must be finite and above 0")
            for bad in (0, -1, math.inf, math.nan)
        ],
        *[
            (SLO | {"target_ttft_factor": bad}, "target_ttft_factor must be 0 .off. or more")
            for bad in (-1, math.inf, math.nan)
        ],
        ({"target_ttft_ms": 500}, "target_ttft_ms needs scheduling_policy=slo"),
        ({"target_ttft_factor": 5}, "target_ttft_factor needs scheduling_policy=slo"),
        (SLO | {"target_itl_ms": 0}, "slo needs a target_itl_ms above 0"),
        (SLO | {"enable_chunked_prefill": False}, "slo .* needs enable_chunked_prefill"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        EngineSettings(**settings)


@pytest.mark.parametrize(("is_gpu", "defaults"), [(False, ON_CPU), (True, ON_GPU)])
def test_a_budget_leaves_it_the_devices_targets(is_gpu, defaults):
    filled = EngineSettings(max_num_batched_tokens=64, **SLO).for_device(is_gpu=is_gpu)
    assert (filled.budget, filled.target_itl_ms, filled.target_ttft_ms) == (64, *defaults[1:])


def test_passes_that_overlap_are_refused_by_name(tiny):
    with pytest.raises(ValueError, match="slo is not implemented with a runner whose depth"):
        Engine(*tiny, runner=TokenRunner(16, depth=2), **SLO)
    for split, sizes in {
        "pipeline": {"pipeline_parallel_size": 2},
        "disaggregated": {"disaggregate": True},
    }.items():
        with pytest.raises(ValueError, match=f"slo is not implemented with {split}"):
            Cluster("tiny", Layout(**sizes), **SLO)


def test_release_1s_engine_asks_for_an_update(release_1):
    with Solution(release_1.root).active():
        from tiny_llm import engine, load

        with pytest.raises(ValueError, match=r"slo needs newer given code; run `.*update`"):
            engine.Engine(*load("tiny"), **SLO)


def test_a_scheduler_of_ones_own_is_kept_and_gets_the_timing(tiny):
    class Mine(PreemptingScheduler):
        pass

    engine = Engine(*tiny, scheduler=Mine, clock=lambda: 7, target_itl_ms=50, **SLO)
    pace = engine.scheduler.pace
    assert (type(engine.scheduler), type(pace), pace.clock(), pace.target) == (
        Mine,
        Timing,
        7,
        0.05,
    )
    asked = [[300] * 3, prompt(40)], SamplingParams(6)
    assert engine.generate(*asked) == Engine(*tiny).generate(*asked)


def test_it_works_with_compiled_steps(tiny):
    asked = [[300] * 3, prompt(40)], SamplingParams(4)
    engine = Engine(*tiny, cudagraph_capture_sizes=[2], **SLO)
    assert engine.generate(*asked) == Engine(*tiny).generate(*asked)


def timed_engine(tiny, **settings):
    runner = TimedRunner(4)
    settings = {"block_size": 4, "num_blocks": 2000, "target_itl_ms": 40, **SLO, **settings}
    return Engine(*tiny, runner=runner, clock=runner.clock, **settings), runner


# The pool's growth makes a long pause now and then.
@pytest.mark.parametrize("pauses", [[0], [0.006], [0.001] * 6 + [0.02]], ids=str)
def test_a_stream_meets_its_itl_target_even_with_pauses_between_the_steps(tiny, pauses):
    engine, runner = timed_engine(tiny, target_ttft_ms=60_000)
    stream, times = engine.submit([300] * 4, SamplingParams(60, ignore_eos=True)), []
    while len(times) < 60:
        if len(times) % 10 == 5:
            engine.submit([len(times)] * 400, SamplingParams(1))
        times += [runner.now for event in engine.step() if event.request_id == stream]
        runner.now += pauses[len(times) % len(pauses)]
    gaps = [later - earlier for earlier, later in pairwise(times[15:])]  # It has learnt by then.
    assert 0.033 < statistics.median(gaps) <= max(gaps) <= 0.040


# The settings, the answers' length, and a request rate that is too high for them.
BOTTLENECKS = {
    "compute": ({"max_num_batched_tokens": 16}, 1, 150),
    "places": ({"max_num_seqs": 2}, 12, 40),
    "pages": ({"num_blocks": 24}, 12, 60),
}


@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_under_endless_overload_a_late_request_is_ahead_after_30_ttft_targets(tiny, bottleneck):
    settings, answer, rate = BOTTLENECKS[bottleneck]
    engine, runner = timed_engine(tiny, target_ttft_ms=60, **settings)
    draw, params = random.Random(0), SamplingParams(answer, ignore_eos=True)
    submitted, unanswered, overtaken_by = 0, {}, 0
    while runner.now < 8:
        while submitted <= runner.now * rate:
            tokens = draw.choices(range(256), k=draw.choice([4, 4, 10, 80]))
            unanswered[engine.submit(tokens, params)] = runner.now
            submitted += 1
        for event in engine.step():
            if (arrived := unanswered.pop(event.request_id, None)) is not None:
                overtaken_by = max(
                    overtaken_by, arrived - min(unanswered.values(), default=arrived)
                )
    check_pages(engine)
    assert len(unanswered) > rate  # The overload is real, and yet the oldest are served.
    assert min(unanswered.values()) > 1
    assert 5 * 0.06 < overtaken_by <= 30 * 0.06


def test_the_plans_do_not_depend_on_when_an_answer_will_end(tiny):
    def plans_until_one_ends(max_tokens):
        engine, runner = timed_engine(tiny, target_ttft_ms=150, max_num_seqs=4)
        for request, most in enumerate(max_tokens):
            engine.submit([request] * (20 + 30 * request), SamplingParams(most, ignore_eos=True))
        while not any(event.finish_reason for event in engine.step()):
            pass
        return runner.plans

    short, long = plans_until_one_ends([20, 90, 25, 70, 20, 21]), plans_until_one_ends([90] * 6)
    assert len(short) >= 20
    assert short == long[: len(short)]


@pytest.mark.slow
def test_replicas_that_are_split_by_tensor_give_one_processs_tokens(tiny):
    asked = [prompt(length, length) for length in (1, 9, 40, 33)], SamplingParams(8)
    layout = Layout(tensor_parallel_size=2, data_parallel_size=2)
    with Cluster("tiny", layout, target_ttft_ms=1, num_blocks=4, **SLO) as cluster:
        assert cluster.generate(*asked) == Engine(*tiny).generate(*asked)
        assert (cluster.settings.scheduling_policy, cluster.settings.target_ttft_ms) == ("slo", 1)


@pytest.mark.slow
def test_on_metal_the_server_shows_its_targets_answers_and_refuses_a_priority(
    metal, tiny_in_bfloat16
):
    flags = "--scheduling-policy", "slo", "--target-ttft-factor", 5
    with serving(*flags, model=tiny_in_bfloat16, env=metal) as server:
        body = {"prompt": [[300] * 3, prompt(200)], "max_tokens": 6, "ignore_eos": True}
        assert answer_to(server, **body)["usage"]["completion_tokens"] == 12
        refused = server.http.post("/v1/completions", json=body | {"priority": 1})
        assert (refused.status_code, "slo have no priorities" in refused.text) == (400, True)
        targets = "target_itl_ms=100, scheduling_policy=slo, target_ttft_ms=2000"
        assert f"{targets}, target_ttft_factor=5." in server.log
