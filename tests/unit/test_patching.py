import gc
import weakref

from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.patching import Patches, unpatched


def make_classes():
    class Base:
        def method(self):
            return []

        @staticmethod
        def static():
            return []

        @classmethod
        def of_class(cls):
            return []

    class Child(Base):
        pass

    return Base, Child


def tagging(tag):
    return lambda original, *args: [*original(*args), tag]


@given(st.permutations(range(4)), st.sampled_from(['method', 'static', 'of_class']), st.booleans())
def test_patches_end_in_any_order(order, name, inherited):
    base, child = make_classes()
    owner = child if inherited else base
    before, original = dict(vars(owner)), base.method
    sets = [Patches() for _ in order]
    for tag, patches in enumerate(sets):
        patches.wrap(owner, name, tagging(tag))
    assert unpatched(owner.method) is original
    for done, tag in enumerate(order):
        assert getattr(child(), name)() == sorted(order[done:])
        sets[tag].undo()
    assert dict(vars(owner)) == before


def test_someone_elses_later_patch_is_kept():
    base, _ = make_classes()
    patches = Patches()
    patches.wrap(base, 'method', tagging('ours'))
    ours = base.method
    base.method = lambda self: [*ours(self), 'theirs']
    patches.undo()
    assert base().method() == ['theirs']


def test_instance_whose_patch_was_overwritten_is_not_kept():
    instance, patches = make_classes()[0](), Patches()
    patches.wrap(instance, 'method', tagging('ours'))
    instance.method = list
    patches.undo()
    held = weakref.ref(instance)
    del instance
    gc.collect()
    assert held() is None


@given(st.permutations(range(3)))
def test_patches_of_an_instance_end_in_any_order(order):
    instance, sets = make_classes()[0](), [Patches() for _ in order]
    for tag, patches in enumerate(sets):
        patches.wrap(instance, 'method', tagging(tag))
    for tag in order:
        sets[tag].undo()
    assert vars(instance) == {}
