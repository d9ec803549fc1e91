"""The doctor reads the real toolboxes' files."""

from mmddp_guard.doctor import rules, survey
from mmddp_guard.doctor.facts import Facts, Toolbox
from tests.support import stack


def test_this_stack_fits_and_another_mmcv_would_not():
    found = survey.toolboxes()
    assert rules.advise(Facts(toolboxes=found, packages=survey.installed())) == []
    for version in ('1.2.0', '2.3.0'):
        advice = rules.advise(Facts(toolboxes={**found, 'mmcv': Toolbox(version)}))
        assert len(advice) == len(stack.TOOLBOXES)


def test_scripts_of_the_first_generation_reject_the_new_flag():
    scripts = survey.old_scripts()
    assert len(scripts) == 3 if stack.HAS_MMCV1 else not any('/mmseg/' in it for it in scripts)
