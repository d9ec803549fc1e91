"""Watches an OpenMMLab test or validation that runs without training, as under dist_test.sh."""

from __future__ import annotations

import logging
from typing import Any, Iterable, Mapping

from torch.nn.parallel import DistributedDataParallel

from mmddp_guard import backend
from mmddp_guard.host import Watcher
from mmddp_guard.hosts import configs, results, runner
from mmddp_guard.hosts.script import settings
from mmddp_guard.options import OPTION_NAMES, Options
from mmddp_guard.patching import Patches
from mmddp_guard.records.schema import CONFIG_FILE


class WatchedTest:
    """Every rank makes one as the test begins. Only ``start`` says whether it is wanted."""

    def __init__(self, watcher: Watcher, logger: logging.Logger) -> None:
        self._watcher, self._patches = watcher, Patches()
        results.follow_collection(self._patches, watcher.gather, logger)

    @classmethod
    def start(
        cls,
        model: Any,
        config: Any,
        hooks: Iterable[object],
        work_dir: str | None,
        logger: logging.Logger,
        timeout_setting: str,
    ) -> WatchedTest | None:
        """Start watching if the config, one of the hooks or ``mmddp-guard run`` asks for it."""
        named = [hook.options for hook in hooks if isinstance(hook, runner.GuardHook)]
        named += configs.guards_in(config or {})
        wanted, model = configs.wanted_options(config), backend.uncompiled(model)
        is_wanted = named or wanted is not None
        if not (is_wanted and isinstance(model, DistributedDataParallel)) or runner.is_training():
            return None
        flags = settings.given()
        sources: list[Mapping[str, object]] = [*named, wanted or {}, flags.get('options', {})]
        options = {name: each[name] for each in sources for name in OPTION_NAMES if name in each}
        if flags.get('overrules_work_dir') or not work_dir:
            work_dir = flags.get('work_dir', settings.WORK_DIR)
        front_end = configs.HOOK if named else CONFIG_FILE
        rest = logger, Options.checked(options), timeout_setting, front_end
        return cls(Watcher(model, 'during the evaluation', work_dir, *rest), logger)

    def close(self, at_exit: bool = False) -> None:
        self._patches.undo()
        self._watcher.close(at_exit)
