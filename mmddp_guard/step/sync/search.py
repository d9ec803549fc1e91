"""Says which parameters DDP's reducer waits for. It takes the others for unused."""

from __future__ import annotations

from typing import Collection, Sequence

from torch import Tensor

from mmddp_guard import backend
from mmddp_guard.backend.autograd import nodes_behind
from mmddp_guard.step.sync.parameters import ReducedParameters


class NoSearch:
    """Without ``find_unused_parameters``, the reducer waits for every parameter.

    Attributes:
        found: Those that it would wait for without the guard.
    """

    def __init__(self, parameters: ReducedParameters) -> None:
        self._parameters = parameters
        self.found = self._everything = frozenset(range(len(parameters.tensors)))

    def note_backward(self, outputs: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        """Note a backward that is about to run, and the outputs of the latest forward."""

    def end_reduction(self) -> None:
        pass

    def expected(self) -> frozenset[int]:
        """Return the parameters that the noted backward is expected to reach."""
        return self._everything

    def before_backward(self) -> frozenset[int]:
        """Return the parameters to wait for, if the buckets overlap with the noted backward."""
        return self._everything

    def after_backward(self, used: Collection[int], scope: frozenset[int]) -> frozenset[int]:
        """Return those of one reducer's ``scope`` to wait for, if its buckets were held."""
        return scope

    def outputs_for(self, awaited: frozenset[int]) -> list[Tensor]:
        """Return the argument for ``prepare_for_backward``."""
        return []


class UnusedSearch(NoSearch):
    """With the flag, the reducer leaves out what it does in stock, and so sends and says the same.

    Stock fails if its search misses a parameter, as one inside a reentrant checkpoint. Those that
    it has once missed show that the search cannot be trusted in this model. Nor is it in
    a backward with a checkpoint, or with a custom function that no earlier one had.
    """

    def __init__(self, parameters: ReducedParameters) -> None:
        super().__init__(parameters)
        self._behind_roots: frozenset[int] = frozenset()
        self._is_trusted = backend.SEARCH_COUNTS_ACCUMULATION
        self._functions: set[str] = set()  # the custom ones since the last reduction
        self._known_functions: set[str] = set()

    def note_backward(self, outputs: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        nodes = nodes_behind(outputs)
        self.found = self._parameters.behind(nodes)
        nodes = nodes_behind(roots, known=nodes)
        self._behind_roots |= self._parameters.behind(nodes)
        self._functions |= backend.custom_functions_in(nodes)

    def end_reduction(self) -> None:
        self._known_functions.update(name for name in self._functions if 'Checkpoint' not in name)
        self._behind_roots, self._functions = frozenset(), set()

    def before_backward(self) -> frozenset[int]:
        may_hide_parameters = not self._functions.issubset(self._known_functions)
        return self._everything if may_hide_parameters else self.expected()

    def expected(self) -> frozenset[int]:
        if not self._is_trusted:
            return self._everything
        used = self.found.union(self._behind_roots, self._parameters.ready)
        return self._complete(used, self._everything)

    def after_backward(self, used: Collection[int], scope: frozenset[int]) -> frozenset[int]:
        if not self.found.issuperset(self._parameters.ready):
            self._is_trusted = False
        return self._complete(used, scope) if backend.SEARCH_COUNTS_ACCUMULATION else scope

    def _complete(self, used: Collection[int], scope: frozenset[int]) -> frozenset[int]:
        awaited = scope & self._parameters.needing_zeros().union(used)
        return awaited or frozenset([max(scope)])  # the reducer starts only when one is ready

    def outputs_for(self, awaited: frozenset[int]) -> list[Tensor]:
        return [self._parameters.as_output(awaited)]
