"""With week 4's features mixed at random, each request gets the tokens that it gets alone."""

import dataclasses
import itertools
import random
import sys
from collections import Counter, defaultdict

import pytest

from support.long_context import scaling
from tiny_llm_kit.checkpoint import open_checkpoint
from tiny_llm_kit.checkpoint.tiny_adapters import save_adapter, seeded_adapter
from tiny_llm_kit.cluster import Cluster, Layout
from tiny_llm_kit.course.exercises import all_exercises
from tiny_llm_kit.course.solution import Solution
from tiny_llm_kit.fused import FUSED
from tiny_llm_ref import SamplingParams
from tiny_llm_ref.architectures import ARCHITECTURES, build
from tiny_llm_ref.engine import Engine
from tiny_llm_ref.loading import PLAIN

MODELS = ("tiny", "tiny-qwen3", "tiny-moe")
CONTEXTS = {
    "plain context": {},
    "yarn": {"rope_scaling": scaling("yarn", 4, 16, attention_factor=1.14)},
    "windows": {"windows": (7, 7)},
    "a window and llama3": {"windows": (None, 5), "rope_scaling": scaling("llama3", 8, 16)},
}
SPECULATION = {
    "no drafts": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, "back_off": False},
    "draft model": {"model": "tiny", "num_speculative_tokens": 3, "back_off": False},
}
GRAMMARS = [None, None, {"regex": "( (the|fox|owl))+"}, {"json": {"type": "array"}}]
# Passes of different shapes round differently, and 8 bits can make a whole step of that.
ROUNDING = {"auto": 1e-3, "int8": 0.05}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """The paths of two adapters for each model."""
    folder, paths = tmp_path_factory.mktemp("adapters"), defaultdict(dict)
    for model in MODELS:
        config = open_checkpoint(model, architectures=ARCHITECTURES).config
        for seed, (name, targets) in enumerate({"all": (), "qk": ("q_proj", "k_proj")}.items()):
            adapter = seeded_adapter(config, seed, rank=3 + seed, targets=targets)
            paths[model][name] = save_adapter(adapter, folder / model / name)
    return paths


def random_params(draw, settings):
    is_sampled = settings["kv_cache_dtype"] == "auto" and draw.random() < 0.4
    return SamplingParams(
        draw.randint(4, 14),
        temperature=0.8 * is_sampled,
        seed=draw.randrange(99),
        frequency_penalty=draw.choice([0, 0.5]) * is_sampled,
        adapter=draw.choice([None, *settings["lora_modules"]]),
        structured_outputs=draw.choice(GRAMMARS),
        prompt_logprobs=draw.choice([None, None, None, 1]),
    )


def run_together(engine, draw, settings):
    """Submit and abort while stepping. Return what each request asked for, and its events."""
    stems = [draw.choices(range(256, 264), k=24) for _ in range(2)]
    asked, events = {}, []
    for _ in range(9):
        prompt = [*draw.choice(stems)[: draw.randint(6, 24)], draw.randrange(256, 264)]
        params = random_params(draw, settings)
        request = engine.submit(prompt, params, priority=draw.randint(-1, 1), logprobs=0)
        asked[request] = prompt, params
        if draw.random() < 0.15:
            engine.abort(draw.choice(list(asked)))
        for _ in range(draw.choice([0, 0, 2, 5])):
            events += step(engine)
    while engine.has_work:
        events += step(engine)
    return [(*asked[n], [event for event in events if event.request_id == n]) for n in asked]


def step(engine):
    events, pages = engine.step(), engine.scheduler.pages
    assert engine.last_plan.size <= engine.settings.budget
    assert sorted([*pages.free, *pages.idle, *pages.users]) == list(range(pages.num_blocks))
    return events


def run_alone(engine, prompt, params):
    engine.submit(prompt, params, logprobs=0)
    events = []
    while engine.has_work:
        events += engine.step()
    return events


def assert_alike(got, want, rounding, may_tie):
    """Return how many tokens were compared."""
    assert [event.error for event in got + want] == [None] * len(got + want)
    scores = [[each.chosen for e in events for each in e.prompt_logprobs] for events in (got, want)]
    was_aborted = got[-1].finish_reason == "abort"
    assert scores[0] == pytest.approx(scores[1][: len(scores[0])], abs=rounding)
    assert was_aborted or len(scores[0]) == len(scores[1])
    ours, theirs = ([e for e in events if e.token is not None] for events in (got, want))
    for count, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        assert one.logprobs.chosen == pytest.approx(other.logprobs.chosen, abs=rounding)
        if one.token != other.token:
            assert may_tie  # The two are equally likely, as far as 8 bits can tell.
            return count
    assert was_aborted or (len(ours), got[-1].finish_reason) == (
        len(theirs),
        want[-1].finish_reason,
    )
    return len(ours)


def with_deadlines(draw):
    """The clock gains 1 ms whenever it is read, so some requests are late and some are not."""
    ticks = itertools.count()
    return {
        "scheduling_policy": "slo",
        "target_itl_ms": draw.choice([10, 40, 200]),
        "target_ttft_ms": draw.choice([5, 200, 2000]),
        "clock": lambda: next(ticks) / 1000,
    }


@pytest.mark.parametrize(
    ("name", "is_slo"),
    [
        ("tiny", False),
        pytest.param("tiny", True, marks=pytest.mark.slow),
        *(pytest.param(name, False, marks=pytest.mark.maintainer) for name in MODELS[1:]),
    ],
)
def test_each_request_gets_what_it_gets_alone(adapters, name, is_slo):
    seen = Counter()
    base = open_checkpoint(name, architectures=ARCHITECTURES)
    for context, changes in CONTEXTS.items():
        checkpoint = dataclasses.replace(base, config=dataclasses.replace(base.config, **changes))
        model = build(checkpoint, PLAIN), checkpoint.tokenizer
        for drafts, speculation in SPECULATION.items():
            draw = random.Random(f"{name} {context} {drafts}")
            dtype = draw.choice(["auto", "auto", "int8"])
            shared = {
                "kv_cache_dtype": dtype,
                "lora_modules": draw.choice([{}, *[adapters[name]] * 3]),
            }
            engine = Engine(
                *model,
                ops=draw.choice([None, FUSED, PLAIN]),
                speculative_config=speculation,
                max_num_batched_tokens=draw.choice([5, 12, 40]),
                block_size=4,
                num_blocks=draw.choice([11, 16]),
                # Swapping is exact only where the pool has 8 bits already.
                preemption_mode="compress" if dtype == "int8" else "recompute",
                **shared,
                **(with_deadlines(draw) if is_slo else {}),
            )
            simple = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
            alone = Engine(*model, ops=PLAIN, num_blocks=4, **simple, **shared)
            for prompt, params, events in run_together(engine, draw, shared):
                want = run_alone(alone, prompt, params)
                count = assert_alike(events, want, ROUNDING[dtype], may_tie=dtype == "int8")
                seen.update({dtype: count, params.adapter: count})
                seen["constrained"] += count * bool(params.structured_outputs)
            stats = engine.stats
            assert stats.used_blocks == 0, (context, drafts)
            seen.update(preemptions=stats.preemptions, hits=stats.prefix_hits)
            seen.update(accepted=stats.accepted_tokens)
            seen.update(rejected=stats.draft_tokens - stats.accepted_tokens)
    # The workloads do reach what they are meant to.
    kinds = [
        "auto",
        "int8",
        "all",
        "qk",
        "constrained",
        "preemptions",
        "hits",
        "accepted",
        "rejected",
    ]
    assert min(seen[kind] for kind in kinds) >= 5, seen


def test_with_every_feature_off_the_engine_imports_nothing_of_week_4():
    week_4 = {f"tiny_llm.{e.file[:-3]}" for e in all_exercises().values() if e.day > "w4"}
    with Solution().active():
        from tiny_llm import engine, load

        plain = engine.Engine(*load("tiny"))
        assert plain.generate(["the fox"], SamplingParams(4))[0].tokens
        assert (type(plain.runner).__name__, type(plain.scheduler).__module__) == (
            "Runner",
            "tiny_llm.pressure",
        )
        assert len(week_4) > 6
        assert week_4 & sys.modules.keys() == set()


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cudagraph_capture_sizes", [4]),
        ("speculative_config", {"method": "ngram"}),
        ("kv_cache_dtype", "int8"),
        ("lora_modules", {"a": "somewhere"}),
    ],
)
def test_a_split_model_refuses_a_feature_by_name(split, name, value):
    with pytest.raises(ValueError, match=f"{name} is not implemented with {split[:6]}"):
        Cluster("tiny", Layout(**{split: 2}), **{name: value})


def test_release_1s_engine_refuses_what_it_would_ignore(release_1):
    with Solution(release_1.root).active():
        from tiny_llm import engine, load

        model = load("tiny")
        for settings in ({"kv_cache_dtype": "int8"}, {"speculative_config": {"method": "ngram"}}):
            with pytest.raises(ValueError, match="needs newer given code"):
                engine.Engine(*model, **settings)
        with pytest.raises(ValueError, match="needs newer given code"):
            engine.Engine(*model).submit("a", SamplingParams(structured_outputs={"regex": "a"}))
