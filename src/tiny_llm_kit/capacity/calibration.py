"""Measure what a pass costs on this computer, so that the simulator can stand in for it.

The passes are timed inside a real server, while a client streams from it. The HTTP thread and the
client take CPU time from the engine, and an engine that is timed alone would seem too fast.
"""

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..bench.status import Status
from ..blas import use_fast_blas
from ..engine_settings import EngineSettings
from ..models import choose_model
from .arrivals import Arrival
from .fitting import TimedPass, fit_costs
from .machines import MOST_JITTER, Machine
from .replaying import replay_on

SECONDS = 40  # About how long the timed rounds take.
LINK = 1.25e9  # The bytes a second to another machine, which is not measured: 10 Gb Ethernet.
# In each round so many requests arrive at once, with prompts of this share of the longest.
_ROUNDS = ((1, 1 / 32), (8, 1 / 12), (1, 1), (32, 1 / 64), (2, 1 / 3), (16, 1 / 16), (4, 1 / 4))
_LONGEST_PROMPT, _LONGEST_ANSWER = 8192, 64
_MEDIAN_DEVIATION = 0.6745  # Of a normal distribution, in standard deviations.
_SERVER = [sys.executable, "-P", "-m", f"{__package__}.timed_server"]

Send = Callable[[list[Arrival]], list[TimedPass]]  # Runs requests, and returns their passes.


def calibrate(
    model: str | None, dtype: str | None, notify: Callable[[str], None], seconds: float = SECONDS
) -> Machine:
    """Serve `model` with the reference's defaults, and fit a machine to its passes."""
    use_fast_blas()  # Before MLX is imported.
    from ..bench.servers import fetched, started

    name = choose_model(model, fetched, notify)
    with tempfile.TemporaryDirectory() as folder, Status(f"Calibrating {name}") as status:
        path = Path(folder, "passes.jsonl")
        command = [*_SERVER, f"--log={path}", f"--model={name}", f"--dtype={dtype or ''}"]
        with started(command) as url, path.open() as log:
            about = json.loads(log.readline())

            def send(arrivals: list[Arrival]) -> list[TimedPass]:
                if failures := replay_on(url, name, arrivals, status.update).failures:
                    raise ValueError(f"a request failed: {next(iter(failures.values()))}")
                return [json.loads(line) for line in log.readlines()]

            room = min(about["max_model_len"], about["kv_tokens"] // 2)
            passes = timed_rounds(send, room, seconds)
    return machine_from(passes, name, about)


def timed_rounds(send: Send, room: int, seconds: float) -> list[TimedPass]:
    """Warm up, see how fast the model is, and run rounds that are sized to take about `seconds`.

    A round's passes have chunks alone, then chunks with decodes, and then ever fewer decodes.
    """
    short = max(1, min(64, room // 2))
    # On a GPU, the first passes of each kind compile their kernels and page the weights in.
    send([Arrival(0, short, 3), Arrival(0, short // 4 + 1, 2), Arrival(0, short // 8 + 1, 4)])
    trial = send([Arrival(0, short, 4)])
    prefill = min(took / spans[0][1] for spans, took in trial)
    decode = min(took for _, took in trial)
    answer = max(2, min(int(seconds / 25 / decode), _LONGEST_ANSWER, room // 4))
    longest = min(int(seconds / 12 / prefill), _LONGEST_PROMPT, room - answer)
    passes = []
    for count, share in _ROUNDS:
        prompt = max(2, int(longest * share))
        answers = [answer - n * answer // (2 * count) for n in range(count)]
        passes += send([Arrival(0, prompt, own) for own in answers])
    return passes


def machine_from(passes: list[TimedPass], model: str, about: dict[str, Any]) -> Machine:
    """`about` is the first line of the timed server's log."""
    machine = Machine(
        name=Path(model).name,
        source="",
        **fit_costs(passes),
        per_transfer=about["token_bytes"] / LINK,
        kv_tokens=about["kv_tokens"],
        is_gpu=about["is_gpu"],
        max_num_seqs=EngineSettings.max_num_seqs,
    )
    error = statistics.median(abs(machine.cost(spans) / took - 1) for spans, took in passes)
    return replace(
        machine,
        source=f"{model} in {about['dtype']}, calibrated on {about['hardware'].rstrip('.')}, "
        f"from {len(passes)} passes with a median error of {error:.0%}",
        jitter=min(round(error / _MEDIAN_DEVIATION, 3), MOST_JITTER),
        # These multiples give a100-7b its targets. Below the floors, HTTP's jitter would decide.
        ttft_target_ms=_round_up(max(500, 1000 * 20 * machine.cost([(0, 1000)]))),
        itl_target_ms=_round_up(max(50, 1000 * 5 * machine.cost([(1000, 1)] * 8))),
    )


def _round_up(number: float) -> float:
    """Return the next of 1, 2, 5, 10, 20 and so on."""
    power = 10.0 ** math.floor(math.log10(number))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= number)
