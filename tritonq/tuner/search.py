"""Find the fastest configuration for one key. It is handed the means of timing, and imports no kernel."""

from collections.abc import Callable, Mapping, Sequence

from tritonq.backends.triton.tiling.configs import Config
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.backends.triton.tiling.table import Entry
from tritonq.core.errors import BackendError
from tritonq.tuner import candidates

#: Microseconds for each of the configurations that launches and gives the right output. The others are left out.
Race = Callable[[Sequence[Config]], Mapping[Config, float]]

#: A smaller gain over the rule's choice is taken for noise.
_MIN_GAIN = 1.01

_FINALISTS = 3


def search(gpu: Gpu, key: Key, default: Config, race: Race, exhaustive: bool = False) -> Entry:
    def ranked(configs: list[Config]) -> dict[Config, float]:
        times = race(list(dict.fromkeys([default, *configs])))
        if default not in times:
            raise BackendError(
                f"the default {default} fails or is wrong for {key}; this is a fault in tritonq, so "
                "please report the output of `tritonq doctor`"
            )
        return dict(sorted(times.items(), key=lambda item: item[1]))

    # The leaders run again beside the winner's neighbours, so that one lucky sample decides nothing.
    leaders = list(ranked(candidates.first_round(gpu, key, exhaustive)))[:_FINALISTS]
    times = ranked(leaders + candidates.neighbours(gpu, key, leaders[0]))
    best = next(iter(times))
    if times[default] < _MIN_GAIN * times[best]:
        best = default
    return Entry(key, best, times[best], times[default])
