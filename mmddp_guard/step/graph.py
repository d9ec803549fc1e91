"""Walks autograd graphs."""

from __future__ import annotations

from typing import Any, Iterable

from torch import nn

from mmddp_guard.torch_compat import Node, root_node


def nodes_behind(roots: Iterable[Any]) -> set[Node]:
    """The nodes that a backward from these tensors runs. A reentrant checkpoint is one node."""
    seen: set[Node] = {root_node(root) for root in roots} - {None}
    stack = list(seen)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    return seen


def is_placeholder(nodes: Iterable[Node]) -> bool:
    """Whether a graph grows from bare scalars alone, like ``tensor(0., requires_grad=True)``."""
    leaves = (node.variable for node in nodes if type(node).__name__ == 'AccumulateGrad')
    return all(leaf.numel() == 1 and not isinstance(leaf, nn.Parameter) for leaf in leaves)
