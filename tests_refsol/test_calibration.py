"""Calibrating a machine, and replaying a trace against a real server."""

import json
import math
import random
import statistics
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from helpers.serving import serving
from tiny_llm_kit.capacity.arrivals import Arrival, scale_lengths
from tiny_llm_kit.capacity.calibration import machine_from, timed_rounds
from tiny_llm_kit.capacity.fitting import fit_costs
from tiny_llm_kit.capacity.machine_files import load_machine, save_machine
from tiny_llm_kit.capacity.machines import MACHINES
from tiny_llm_kit.capacity.measuring import measure, measured_capacity
from tiny_llm_kit.capacity.replaying import replay_on, token_ids
from tiny_llm_kit.capacity.simulator import SimulatedEngine
from tiny_llm_kit.capacity.slos import Slos
from tiny_llm_kit.capacity.timed_server import TimedEngine
from tiny_llm_kit.capacity.trials import Problem
from tiny_llm_kit.course.solution import Solution
from tiny_llm_kit.types import SamplingParams
from tiny_llm_ref.engine import Engine
from tiny_llm_ref.sequence import Sequence

A100 = MACHINES["a100-7b"]
CPU = replace(
    A100,
    per_pass=0.01,
    weights=0.02,
    per_token=0.002,
    per_piece=0.001,
    per_key=1e-5,
    per_pair=1e-6,
    is_gpu=False,
)
ABOUT = {"hardware": "A chip.", "dtype": "float32", "token_bytes": 1000, "kv_tokens": 10**5}
UNSEEN = [[(0, 1000)], [(3000, 1)], [(500, 1)] * 24, [*[(200, 1)] * 8, (300, 100)]]


def passes_of_a_calibration(machine):
    """Run the calibration's own rounds on a simulated machine. Return the passes and their time."""

    engine = SimulatedEngine(machine, enable_prefix_caching=False, num_blocks=4096)

    def send(arrivals):
        passes, left = [], {n: arrival.answer for n, arrival in enumerate(arrivals)}
        for n, arrival in enumerate(arrivals):
            engine.scheduler.add(Sequence(n, [1] * arrival.prompt, 10**4))
        while any(left.values()):
            pieces = engine.step().pieces
            spans = [(piece.start, len(piece.tokens)) for piece in pieces]
            passes.append((spans, machine.cost(spans)))
            for piece in pieces:
                left[piece.request] -= piece.samples
                if not left[piece.request]:
                    engine.scheduler.remove(piece.request)
        return passes

    return timed_rounds(send, 32_768, 40), engine.now


@pytest.mark.parametrize("machine", [CPU, MACHINES["m4-0.5b"], A100], ids=["cpu", "mac", "a100"])
def test_a_short_noisy_calibration_predicts_passes_that_it_never_saw(machine):
    with Solution().active():
        passes, seconds = passes_of_a_calibration(machine)
    assert seconds < 60
    draw = random.Random(0)
    noisy = [(spans, took * draw.uniform(0.9, 1.1)) for spans, took in passes]
    noisy[40] = (noisy[40][0], 20 * noisy[40][1])  # A kernel was compiled.
    found = machine_from(noisy, "models/mine", ABOUT | {"is_gpu": machine.is_gpu})
    assert [found.cost(s) for s in UNSEEN] == pytest.approx(
        list(map(machine.cost, UNSEEN)), rel=0.1
    )
    assert found.jitter == pytest.approx(0.065, abs=0.02)  # The noise's deviation is 0.058.
    if machine is A100:
        assert (found.name, found.ttft_target_ms, found.itl_target_ms) == ("mine", 2000, 100)


def test_simulated_passes_vary_by_the_machines_jitter_and_alike_on_every_run():
    def ratios():
        with Solution().active():
            engine, found = SimulatedEngine(replace(CPU, jitter=0.2)), []
            engine.scheduler.add(Sequence(0, [1], 10**4))
            for position in range(1000):
                began = engine.now
                engine.step()
                found.append((engine.now - began) / CPU.cost([(position, 1)]))
        return found

    first = ratios()
    assert statistics.fmean(first) == pytest.approx(1, abs=0.015)
    assert statistics.stdev(map(math.log, first)) == pytest.approx(0.2, rel=0.1)
    assert ratios() == first


def test_a_calibration_of_a_wildly_uneven_machine_still_opens(tmp_path):
    passes = [([(0, n)], CPU.cost([(0, n)]) * by) for n in (1, 9, 99) for by in (0.01, 1, 100)]
    found = machine_from(passes, "mine", ABOUT | {"is_gpu": False})
    save_machine(found, tmp_path / "machine.json")
    assert load_machine(tmp_path / "machine.json").jitter == 1


def test_a_machine_file_without_jitter_has_none(tmp_path):
    fields = {name: value for name, value in asdict(CPU).items() if name != "jitter"}
    (tmp_path / "machine.json").write_text(json.dumps({"format": 1, **fields}))
    assert load_machine(tmp_path / "machine.json") == CPU


def test_no_cost_is_negative_even_if_deeper_passes_happened_to_be_faster():
    passes = [([(at, n)], 0.1 + 0.01 * n - 1e-5 * at) for at in (0, 500, 900) for n in (1, 9, 99)]
    costs = fit_costs(passes)
    assert min(costs.values()) == costs["per_key"] == 0
    assert costs["per_token"] == pytest.approx(0.01, rel=0.1)


def test_a_pass_includes_the_servers_work_between_steps_but_no_idle_time(tiny):

    now, passes = [0], []
    engine = TimedEngine(Engine(*tiny), passes.append, lambda: now[0])
    for prompt in ([5, 6, 7], [8, 9]):
        engine.step()
        now[0] += 1000
        engine.submit(prompt, SamplingParams(max_tokens=2, ignore_eos=True))
        while engine.has_work:
            engine.step()
            now[0] += 1
    assert passes == [[[(0, 3)], 1], [[(3, 1)], 0], [[(0, 2)], 1], [[(2, 1)], 0]]


@pytest.mark.slow
@pytest.mark.standin
def test_on_metal_every_timed_pass_waits_for_the_device(tiny):
    """Or else a chunk that samples nothing would be charged to the pass after it."""
    from standin.work import counting

    engine = TimedEngine(Engine(*tiny, max_num_batched_tokens=16), lambda _: None)
    engine.submit(list(range(40)), SamplingParams(max_tokens=3, ignore_eos=True))
    waits = []
    while engine.has_work:
        with counting() as work:
            engine.step()
        waits.append(work.waits > 0)
    assert waits == [True] * 5


@pytest.mark.slow
def test_on_metal_a_calibration_through_the_server_gives_a_gpus_machine(blank, metal):
    script = (
        "from pathlib import Path\n"
        "from tiny_llm_kit.capacity.calibration import calibrate\n"
        "from tiny_llm_kit.capacity.machine_files import save_machine\n"
        "save_machine(calibrate('tiny', None, print, 0.1), Path('mine.json'))"
    )
    done = blank.python("-c", script, env=metal)
    assert done.returncode == 0, done.stderr
    machine = load_machine(blank.folder / "mine.json")
    assert (machine.is_gpu, machine.max_num_seqs, "on the GPU" in machine.source) == (
        True,
        32,
        True,
    )
    assert machine.cost([(0, 1000)]) > machine.cost([(0, 1)]) > 0


def test_a_machine_is_read_back_as_it_was_saved_or_as_an_editor_saves_it(tmp_path):
    save_machine(CPU, path := tmp_path / "machine.json")
    assert load_machine(path) == CPU
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_machine(path) == CPU


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"format": 2}, "has format 2"),
        ({"format": None}, "is not a machine file"),
        ({"per_pair": None}, "lacks per_pair"),
        ({"per_tokn": 1}, "'per_tokn' is not one of the fields"),
        ({"per_token": 0}, "per_token must be a number above 0"),
        ({"per_pass": -1}, "per_pass must be a number, 0 or more"),
        ({"weights": math.nan}, "weights must be a number"),
        ({"per_key": "1e-5"}, "per_key must be a number"),
        ({"jitter": 10}, "jitter must be at most 1 .* about 10%"),
        ({"kv_tokens": 1.5}, "kv_tokens must be a whole number"),
        ({"is_gpu": "no"}, "is_gpu must be true or false"),
    ],
)
def test_a_bad_machine_file_is_refused_by_its_field(tmp_path, changes, said):
    fields = {"format": 1, **asdict(CPU), **changes}
    path = tmp_path / "machine.json"
    path.write_text(json.dumps({name: v for name, v in fields.items() if v is not None}))
    with pytest.raises(ValueError, match=said):
        load_machine(path)


def test_real_prompts_share_what_the_trace_shares_and_nothing_with_another_replay():
    first, second = scale_lengths([Arrival(0, 900, 1, (0, 1)), Arrival(0, 700, 1, (0, 2))], 1 / 8)
    ids = token_ids(0, first, "a")
    assert (len(ids), ids[:64]) == (112, token_ids(1, second, "a")[:64])
    assert ids[64:72] != token_ids(1, second, "a")[64:72]
    assert ids[:8] != token_ids(0, first, "b")[:8]


@pytest.mark.parametrize("truth", [0.76, 0.95, 1.05, 1.3])
def test_a_guess_that_is_within_a_quarter_takes_at_most_four_real_runs(truth):
    found, runs = measured_capacity(lambda rate: SimpleNamespace(passed=rate <= truth), 1)
    assert found.rate <= truth < found.fails_at <= 1.12 * found.rate
    assert len(runs) <= 4


def test_a_search_of_a_real_server_gives_up_before_its_runs_take_hours():
    found, runs = measured_capacity(lambda rate: SimpleNamespace(passed=False), 1)
    assert (found.rate, found.fails_at >= 1 / 4, len(runs) <= 5) == (0, True, True)


@pytest.fixture(scope="module")
def server():
    with serving("--max-model-len", 200) as own:
        yield own


def test_a_replay_times_every_token_and_counts_a_refusal_as_a_miss(server):
    arrivals = [Arrival(0, 70, 40, (0,), 64), Arrival(0.2, 90, 1, (0,), 64), Arrival(0.2, 300, 1)]
    hits = server.metric("prefix_cache_hits_total")
    replay = replay_on(f"{server.url}/v1", "tiny", arrivals, lambda _: None)
    assert {number: len(times) for number, times in replay.token_times.items()} == {0: 40, 1: 1}
    assert replay.token_times[1][0] > 0.2
    assert (replay.missed, "400" in replay.failures[2]) == ({2}, True)
    assert server.metric("prefix_cache_hits_total") - hits == 64


@pytest.mark.parametrize("strict", ["ttft_ms", "itl_ms"])
def test_a_run_that_has_failed_either_slo_does_not_wait_for_the_rest(server, strict):
    arrivals = [Arrival(0, 9, 20), Arrival(0, 9, 20), Arrival(10**4, 9, 20)]
    slos = Slos(**{"ttft_ms": 1e6, "itl_ms": 1e6, strict: 1e-6}, share=0.6)
    run = measure(Problem(CPU, arrivals, slos), f"{server.url}/v1", "tiny", None, whole=False)
    assert (run.passed, run.replay.missed, run.replay.ended) == (False, {0, 1}, 2)


def test_bench_names_a_request_that_the_server_cannot_take(blank, server):
    (blank.folder / "own.csv").write_text("0,10,5\n1,10,5\n2,199,5\n")
    done = blank.run("bench", "--trace", "own.csv", "--skip", 1, "--url", server.url)
    assert (done.returncode, "request 3 of the trace has 204 tokens" in done.stderr) == (2, True)


@pytest.mark.slow
def test_bench_starts_a_server_and_sets_the_prediction_beside_each_run(blank):
    save_machine(replace(CPU, per_pass=100), blank.folder / "slow.json")
    (blank.folder / "own.csv").write_text("0,400,20\n1,800,20\n2,400,20\n")
    trace = ("--trace", "own.csv", "--length-scale", 0.1, "--machine", "slow.json")
    slos = ("--ttft-target-ms", 60_000, "--itl-target-ms", 60_000, "--scheduling-policy", "slo")
    search = ("--find-capacity", "--request-rate", 50, "--json")
    done = blank.run("bench", "--model", "tiny", *trace, *slos, *search)
    found = json.loads(done.stdout)
    assert (found["capacity"] > 50, found["fails_at"], found["predicted_capacity"]) == (
        True,
        None,
        0,
    )
    assert found["rows"][0]["Requests/s"] == pytest.approx(50)
    assert {(r["Ended"], r["Missed"], r["Missed, simulated"]) for r in found["rows"]} == {(3, 0, 3)}
    assert "warning" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--skip 3", "--skip needs --trace"),
        ("--trace code --sweep", "takes no --trace"),
        ("--trace code --find-capacity", "needs a rate to start at"),
        ("--trace code --ttft-target-factor 5", "needs --machine"),
        ("--trace code --share 2", "--share must be"),
    ],
)
def test_bench_refuses_flags_that_it_would_ignore(flags, said):
    from typer.testing import CliRunner

    from tiny_llm_kit.cli import app

    assert said in str(CliRunner().invoke(app, ["bench", "--model=tiny", *flags.split()]).exception)
