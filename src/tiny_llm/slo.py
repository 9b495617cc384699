# exercise w4d7.SloScheduler
"""Week 4, day 7: a scheduler that meets the SLOs of as many requests as it can.

The whole file is yours. Override any of the inherited methods, and add any helpers.

A request meets its SLOs if its first token comes within its TTFT target, and no two of its tokens
are more than `settings.target_itl_ms` apart. Its TTFT target is the longer of
`settings.target_ttft_ms`, and `settings.target_ttft_factor` times the time of one pass over its
whole prompt. The goal is the highest request rate at which 90% of requests meet their SLOs.

`self.pace` is a `Timing`. Its `clock()` is the time in seconds, and its `costs` predict the time of
a pass from the passes so far. A request is added between passes, so it may have arrived as early as
the latest pass began. Its `limit` says nothing about how long its answer will be.

Whatever the load, these invariants must hold:

1. A plan has at most `settings.budget` tokens, and at most `settings.seats` sequences are running.
2. Every position is computed before it is read, in a page that holds nothing else that is still
   needed. When a request ends or is removed, its pages are given back.
3. Every request gets its whole answer, however late, unless the engine calls `remove`. It may do
   that between any two passes, even for a request that has ended. While there are requests, no
   plan is empty.
4. Once a request has waited for 30 times its TTFT target, for its first token or for its next, no
   request that arrives after that moment gets a token before it does.
5. Plans depend only on the settings, the requests so far and `self.pace`.
6. The chunks' sizes go through `_limit_scoring(prefills, counts)`, as in `Scheduler.split`. That
   bounds the memory of requests for a prompt's log probabilities.
"""

from tiny_llm_kit.engine_settings import EngineSettings

from .prefix_cache import PrefixCache
from .pressure import PreemptingScheduler
from .scheduler import _limit_scoring
from .timing import Timing


class SloScheduler(PreemptingScheduler):
    pace: Timing

    def __init__(self, pages: PrefixCache, settings: EngineSettings, pace: Timing) -> None:
        super().__init__(pages, settings, pace)
        raise NotImplementedError("w4d7.SloScheduler")
