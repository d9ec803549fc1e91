"""Rules of the source that keep one step readable. See docs/contributing.md."""

import ast
import re

import pytest

from mmddp_guard.backend.events import Event, Order, TorchEvents
from mmddp_guard.guard import Guard
from mmddp_guard.host import InferringHost
from mmddp_guard.patching import Patches
from tests.support import stack

PACKAGE = stack.ROOT / 'mmddp_guard'
PARTS = 'host.py guard.py assembly.py state.py step checks checkpoint tracing backend comm records'
CORE = [
    path
    for part in PARTS.split()
    for path in [*PACKAGE.glob(part), *(PACKAGE / part).rglob('*.py')]
    if path.is_file()
]


def files_with(pattern, paths):
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in paths
        if re.search(pattern, path.read_text(encoding='utf-8'))
    }


def test_only_the_accelerator_uses_cuda():
    pattern = r"torch\.cuda\.(?!amp\.GradScaler)|is_cuda|'cuda'|'nccl'|ProcessGroupNCCL"
    assert files_with(pattern, CORE) == {'backend/accelerator.py'}


@pytest.mark.parametrize(
    ('pattern', 'allowed'),
    [
        (r'\.(bind|listen)\(\(?(address|callers)|create_connection', {'comm/connection.py'}),
        (r'subprocess\.(Popen|run)\(', {'children.py', 'tracing/client.py'}),
    ],
)
def test_one_mechanism(pattern, allowed):
    assert files_with(pattern, PACKAGE.rglob('*.py')) == allowed


def sources(folder=''):
    return {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding='utf-8'))
        for path in (PACKAGE / folder).rglob('*.py')
    }


def found_in(trees, find):
    return [f'{name}:{node.lineno}' for name, tree in trees.items() for node in find(tree)]


def names_of(kind):
    """Return its attributes, those that its constructors set included."""
    modules = {base.__module__.replace('.', '/') for base in kind.__mro__[:-1]}
    texts = [(stack.ROOT / f'{module}.py').read_text(encoding='utf-8') for module in modules]
    return {*dir(kind), *re.findall(r'self\.(\w+)', ''.join(texts))}


def reaches_behind_the_guard(tree):
    """Yield each use of a private attribute of ``Guard`` or ``Host``."""
    names = names_of(Guard) | names_of(InferringHost) - {'_host'}  # the last is a listener's
    private = {name for name in names if re.match('_[a-z]', name)}
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return [node for node in attributes if node.attr in private - defined]


def test_hosts_see_nothing_behind_guard_and_host():
    assert found_in(sources('hosts'), reaches_behind_the_guard) == []


def test_guard_shows_none_of_its_parts():
    import torch

    guard = Guard(torch.nn.Linear(1, 1))
    public = [value for name, value in vars(guard).items() if not name.startswith('_')]
    guard.close()
    modules = {type(value).__module__ for value in public}
    assert {name for name in modules if name.startswith('mmddp_guard')} == {'mmddp_guard.options'}


def vague_names(tree):
    return [
        node
        for node in ast.walk(tree)
        if getattr(node, 'id', getattr(node, 'arg', getattr(node, 'attr', ''))) in ('own', '_own')
    ]


def arithmetic_on_booleans(tree):
    def is_boolean(node):
        called = getattr(node, 'func', node)
        name = getattr(called, 'id', getattr(called, 'attr', ''))
        is_negation = isinstance(getattr(node, 'op', None), ast.Not)
        return isinstance(node, ast.Compare) or is_negation or re.match('_?(is_|has_|bool$)', name)

    def operands(node):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.Gt, ast.GtE)):
            return [node.left, *node.comparators]
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):  # types, or tensors
            return []
        if isinstance(node, ast.AugAssign):
            return [node.target, node.value]
        return [node.left, node.right] if isinstance(node, ast.BinOp) else []

    return [node for node in ast.walk(tree) if any(map(is_boolean, operands(node)))]


@pytest.mark.parametrize('find', [vague_names, arithmetic_on_booleans])
def test_plain_code(find):
    assert found_in(sources(), find) == []


@pytest.mark.parametrize(
    ('find', 'code'),
    [
        (reaches_behind_the_guard, 'self.guard._parts.controller.agree()'),
        (reaches_behind_the_guard, 'model.guard._controller'),
        (vague_names, 'for own in ranks: pass'),
        (arithmetic_on_booleans, "text += ' more' * (size > 1)"),
        (arithmetic_on_booleans, 'self.is_done &= other'),
    ],
)
def test_these_rules_can_fail(find, code):
    assert find(ast.parse(code))


def import_circles(trees):
    """Return the modules in or above a circle. Imports for types and in functions count too."""
    modules = {
        re.sub(r'(/__init__)?\.py', '', f'mmddp_guard/{name}'): trees[name] for name in trees
    }
    imports = {}
    for module, tree in modules.items():
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        paths = [
            (node.module.replace('.', '/'), each.name) for node in nodes for each in node.names
        ]
        imports[module] = {f'{a}/{b}' if f'{a}/{b}' in modules else a for a, b in paths} & set(
            modules
        )
    imports.pop('mmddp_guard', None)  # it only hands out the public names
    while True:
        leaves = [module for module, imported in imports.items() if imported.isdisjoint(imports)]
        if not leaves:
            return {module: imported & set(imports) for module, imported in imports.items()}
        for module in leaves:
            del imports[module]


def test_no_import_circles():
    circle = {'a.py': 'from mmddp_guard.b import x', 'b.py': 'from mmddp_guard import a'}
    assert len(import_circles({name: ast.parse(code) for name, code in circle.items()})) == 2
    assert import_circles(sources()) == {}


def test_subscribers_run_in_the_written_order_whenever_they_came():
    event, patches, seen = Event(), Patches(), []
    for order, name in [(Order.TRACER, 'c'), (Order.HOST, 'b'), (Order.SIMULATION, 'd')]:
        event.listen(patches, order, lambda _, name=name: seen.append(name))
    event.listen(patches, Order.HOST, lambda _: seen.append('a'))
    event.emit('torch', seen.append)
    assert seen == ['a', 'b', 'c', 'd', 'torch']


def test_a_seam_is_patched_once_and_restored_with_its_last_subscriber():
    import torch

    original, first, second = torch.save, Patches(), Patches()
    TorchEvents.save.listen(first, Order.STEP, id)
    patched = torch.save
    TorchEvents.save.listen(second, Order.HOST, id)
    first.undo()
    assert torch.save is patched is not original
    second.undo()
    assert torch.save is original
