"""Simulated machines: what a forward pass costs, and how large a KV cache fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..hardware import CHIPS, MODELS, Chip, ModelShape

Span = tuple[int, int]  # Where a piece starts, and how many tokens it has.

# The shares of a data sheet's peaks that the presets are assumed to reach.
BANDWIDTH_SHARE, MATMUL_SHARE, ATTENTION_SHARE = 0.785, 0.58, 0.48
MOST_JITTER = 1.0  # With much more, a few rare passes would hold nearly all of the time.
MISTRAL_7B = ModelShape("Mistral-7B", 32, 4096, 32, 8, 128, 14_336, 32_000)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A model on a chip. The costs are in seconds."""

    name: str
    source: str  # Where the costs come from, for every report to say.
    per_pass: float
    weights: float = 0  # Reading the weights once. The matmuls take at least this long.
    per_token: float  # One token's matmuls, when they are compute-bound.
    per_piece: float = 0
    per_key: float = 0  # Reading one cached position, once for each piece that attends to it.
    per_pair: float  # One query's attention to one key.
    per_transfer: float  # Sending one position's keys and values to another machine.
    jitter: float = 0  # The standard deviation of the logarithm of a pass's time over its cost.
    kv_tokens: int  # The positions that the KV cache can hold.
    is_gpu: bool = True  # It chooses the engine's default token budget and ITL target.
    max_num_seqs: int = 256
    ttft_target_ms: float = 2000
    itl_target_ms: float = 100

    def cost(self, spans: Sequence[Span]) -> float:
        """Return the mean time of a forward pass over these pieces."""
        tokens = keys = pairs = 0
        for start, count in spans:
            tokens += count
            keys += start
            pairs += count * start + count * (count + 1) // 2
        matmuls = max(self.weights, tokens * self.per_token)
        attention = keys * self.per_key + pairs * self.per_pair
        return self.per_pass + len(spans) * self.per_piece + matmuls + attention


def worked_out(
    name: str, chip: Chip, model: ModelShape, *, usable: float, link: float, **defaults: Any
) -> Machine:
    """Price a model on a chip.

    The weights and the KV cache may take the share `usable` of its memory. `link` is the bytes a
    second that it can send to another machine.
    """
    bandwidth = BANDWIDTH_SHARE * chip.bandwidth
    token_flops = 2 * model.stored_bytes / model.bytes_per_weight
    pair_flops = 4 * model.layers * model.heads * model.head_dim
    return Machine(
        name=name,
        source=f"{model.name} on the {chip.name}, worked out from data sheets and not measured",
        per_pass=0.001,
        weights=_two_digits(model.stored_bytes / bandwidth),
        per_token=_two_digits(token_flops / (MATMUL_SHARE * chip.flops)),
        per_key=_two_digits(model.token_bytes / bandwidth),
        per_pair=_two_digits(pair_flops / (ATTENTION_SHARE * chip.flops)),
        per_transfer=_two_digits(model.token_bytes / link),
        kv_tokens=int((usable * chip.memory - model.stored_bytes) / model.token_bytes),
        **defaults,
    )


def _two_digits(seconds: float) -> float:
    """An estimate has no more than that."""
    return float(f"{seconds:.1e}")


_PRESETS = (
    worked_out("a100-7b", CHIPS["a100"], MISTRAL_7B, usable=0.9, link=26e9),
    worked_out(
        "h100-7b",
        CHIPS["h100"],
        MISTRAL_7B,
        usable=0.9,
        link=50e9,
        ttft_target_ms=1000,
        itl_target_ms=50,
    ),
    worked_out(
        "m4-max-7b",
        CHIPS["m4-max"],
        MISTRAL_7B,
        usable=0.5,
        link=10e9,
        max_num_seqs=32,
        ttft_target_ms=20_000,
        itl_target_ms=250,
    ),
    worked_out(
        "m4-0.5b",
        CHIPS["m4"],
        MODELS["0.5b"],
        usable=0.5,
        link=1.25e9,
        max_num_seqs=32,
        ttft_target_ms=10_000,
    ),
)
MACHINES = {machine.name: machine for machine in _PRESETS}
