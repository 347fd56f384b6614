"""Race configurations of one op: compile in parallel, check each output, and time with a cold L2."""

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tritonq.backends.triton import dispatch, launch, probes, selfcheck
from tritonq.backends.triton.sandbox import Sandbox
from tritonq.backends.triton.tiling.configs import RISKY, Config, MatmulConfig
from tritonq.backends.triton.tiling.keys import Key
from tritonq.benchmark import timing
from tritonq.core.errors import BackendError, TritonqWarning
from tritonq.tuner.products import trial_of
from tritonq.tuner.trial import ROUNDS
from tritonq.tuning_problems import Problem


class Race:
    """Call it with configurations, for the microseconds of each that launches and gives the right output."""

    def __init__(self, problem: Problem, key: Key, sandbox: Sandbox) -> None:
        self.trial, self._problem, self._key, self._sandbox = trial_of(problem, key), problem, key, sandbox
        self._device, self._contest = problem.layer.device, self.trial.contest(key.op)
        self._is_sound: dict[Config, bool] = {}

    def __call__(self, configs: Sequence[Config]) -> dict[Config, float]:
        run, operands, _ = self._contest
        new = [config for config in configs if config not in self._is_sound and self._may_run(config)]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))  # MLIR, LLVM and ptxas run outside the GIL
        try:
            builds = [pool.submit(run, config, operands[0], launch.Compiler()) for config in new]
            pool.shutdown()
        finally:
            pool.shutdown(cancel_futures=True)
        for config, build in zip(new, builds, strict=True):
            self._is_sound[config] = not isinstance(build.exception(), launch.BUILD_ERRORS) and self._check(config)

        sound = [config for config in configs if self._is_sound.get(config)]
        rivals = {config: [functools.partial(run, config, operand) for operand in operands] for config in sound}
        times = timing.measure(rivals, self._device, self._device.type == "cuda", ROUNDS) if rivals else {}
        return {config: time.median_us for config, time in times.items()}

    def _may_run(self, config: Config) -> bool:
        return dispatch.may_run(self._device, probes.kind_of(self._key.op, config))

    def _check(self, config: Config) -> bool:
        run, operands, is_right = self._contest
        if self._device.type == "cuda" and isinstance(config, MatmulConfig) and config.variant in RISKY:
            if not (self._may_run(config) and self._survives(config)):
                return False
        try:
            out = run(config, operands[0], launch.Poisoner())
        except torch.OutOfMemoryError:
            raise
        except launch.BUILD_ERRORS:
            return False
        if not (verdict := is_right(out)):
            warnings.warn(f"{config} gives a wrong result, so it cannot win", TritonqWarning, stacklevel=2)
        return verdict

    def _survives(self, config: MatmulConfig) -> bool:
        """One that hangs or crashes rules out its variant for this process, as each further try could cost a minute."""
        try:
            self._sandbox.call(_launch_once, self._problem, self._key, config)
        except BackendError as error:
            kind = probes.kind_of(self._key.op, config)
            selfcheck.record(launch.gpu_of(self._device), kind, f"with {config}, {error}")
            return False
        return True


_last_trial = functools.lru_cache(maxsize=1)(trial_of)


def _launch_once(problem: Problem, key: Key, config: MatmulConfig) -> None:
    """In the sandbox."""
    run, operands, _ = _last_trial(problem, key).contest(key.op)
    with contextlib.suppress(launch.OutOfResources):  # which the tuner's own launch then meets too
        run(config, operands[0])
    torch.cuda.synchronize(problem.layer.device)
    torch.cuda.empty_cache()
