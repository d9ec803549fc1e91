"""``mmddp-guard report``, in a real browser."""

import json
import os
import time

import pytest

from mmddp_guard.cli.main import main
from mmddp_guard.diagnosis import verdict
from mmddp_guard.diagnosis.judge import judge
from mmddp_guard.records import codec
from mmddp_guard.records.schema import Timing
from tests.support import crowds, faults, loop, stack, toy, verdicts
from tests.support.marks import slow
from tests.views import browser

pytestmark = pytest.mark.on_old_torch('the report is written by Python 3.7 too')

needs_browser = pytest.mark.skipif(
    not (browser.CHROMIUM or os.environ.get('CI')), reason='needs chromium on PATH'
)
MARKUP = '</pre><img src="file:///missing.png"><script>alert(1)</script>我的\x1b.jpg'


def report(folder):
    assert main(['report', str(folder), '-o', str(folder / 'page.html')]) == 0
    return folder / 'page.html'


@needs_browser
@pytest.mark.parametrize(
    ('fault', 'tag'), [('skipped', 'first'), slow('skipped last', 'last'), slow('shape', 'last')]
)
def test_a_mismatch_shows_its_line(fault, tag, tmp_path):
    verdicts.stop(tmp_path, 3, faults.train, fault, tmp_path)
    seen = browser.visit(report(tmp_path))
    assert (seen.console, seen.requests) == ([], [])
    assert seen.text_of('<h1.*?</h1>').strip().startswith('mismatch: ranks disagree at step 4')
    marked = seen.text_of('<tr class="marked">.*?</tr>')
    assert 'ranks part here' in marked
    assert faults.line_of(tag) in marked
    assert f'# <{tag}>' in marked
    assert toy.torch.__version__ in seen.text_of('Nodes.*')


@needs_browser
def test_sixty_four_ranks_and_names_that_look_like_markup(tmp_path):
    records, job = crowds.records_of(64, 'skipped', 41, image=MARKUP), crowds.job_of(64)
    for rank, record in records.items():
        late = 0.3 * (rank == 7)
        timings = [Timing(step, 0.02 + late, 0, 0.7 - late, 0.3 - late) for step in range(1, 40)]
        journal = codec.Journal(job, record, time.time() - 99, '', timings, {MARKUP: MARKUP})
        (tmp_path / f'rank{rank}.journal').write_text(codec.dump_journal(journal))
    finding = judge(records, {}, job).verdict
    document = verdict.as_json(finding, verdict.render(finding), job, records)
    (tmp_path / 'verdict.json').write_text(json.dumps(document))
    drop = dict(format=1, step=2, rank=3, cause=MARKUP, images=[dict(path=MARKUP)])
    (tmp_path / 'dropped_steps.jsonl').write_text(json.dumps(drop))
    seen = browser.visit(report(tmp_path))
    assert (seen.console, seen.requests) == ([], [])
    assert '<img' not in seen.dom
    assert '<script' not in seen.dom
    assert seen.text_of('<body.*').count(MARKUP.replace('\x1b', '\\x1b')) == 5
    assert seen.text_of('"calls">.*?</thead>').split()[1:] == ['rank', '41', 'ranks', '0-40,42-63']
    assert 'rank 7 keeps the others waiting' in seen.dom


@needs_browser
@pytest.mark.slow
def test_the_browser_would_tell_of_a_request_or_an_error(tmp_path):
    (tmp_path / 'bad.html').write_text('<img src="http://127.0.0.1:1234/x"><script>oops()</script>')
    seen = browser.visit(tmp_path / 'bad.html')
    assert seen.console
    assert seen.requests


def test_a_healthy_run(tmp_path):
    verdicts.finish(tmp_path, 2, loop.train, toy.Setup(), toy.plan_with(toy.BACKGROUND, 2))
    page = report(tmp_path / 'out').read_text(encoding='utf-8')
    assert '>finished after 5 steps, ' in page
    assert '1 step repaired, 0 steps dropped.' in page
    assert 'heads.loss_box: weight, bias' in page
    assert 'ranks part here' not in page


@pytest.mark.parametrize('stored', sorted((stack.ROOT / 'tests/unit/stored').iterdir()), ids=str)
def test_every_stored_format_opens(stored, tmp_path, capsys):
    assert main(['status', str(stored)]) == 0
    assert capsys.readouterr().out.startswith('stopped by a verdict, mismatch')
    assert main(['report', str(stored), '-o', str(tmp_path / 'new/page.html')]) == 0
    assert 'ranks part here' in (tmp_path / 'new/page.html').read_text(encoding='utf-8')
    assert main(['report', str(stored), '-o', str(tmp_path)]) == 2
    assert 'cannot write' in capsys.readouterr().err


def fail_on_a_name_from_latin_1(name):
    job = loop.ToyJob(toy.Setup())
    with job.guard.step(name):
        job.guard.note_images([name])
        losses = job.model(toy.inputs(0, 0, job.setup.dtype).to(job.guard.device), toy.HEALTHY)
        if loop.rank():
            raise ValueError(name)
        job.guard.parse_losses(losses)[0].backward()


def test_a_name_that_is_not_utf_8_is_shown_escaped(tmp_path, capsys):
    name = os.fsdecode(b'caf\xe9.jpg')
    folder = tmp_path / name
    folder.mkdir()
    verdicts.stop(folder, 2, fail_on_a_name_from_latin_1, name)
    assert main(['report', str(folder / 'out'), '-o', str(folder / 'page.html')]) == 0
    assert 'caf\\udce9.jpg' in (folder / 'page.html').read_text()
    for command in ('explain', 'status'):
        capsys.readouterr()
        main([command, str(folder / 'out')])
        assert 'caf\\udce9.jpg' in capsys.readouterr().out
