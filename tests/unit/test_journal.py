"""The live journal, its copy on disk, and ``explain``."""

import json
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmddp_guard.cli.main import main
from mmddp_guard.records import codec, ring, store
from mmddp_guard.records.schema import Batch, Call, Job, Site, State
from mmddp_guard.records.stacks import SiteCache
from mmddp_guard.tracing.exits import ExceptionLog
from mmddp_guard.tracing.recorder import Recorder
from tests.support import stack
from tests.support.simulation import World, all_reduce

JOB = Job(dict.fromkeys(range(3), 'node'))
STORED = stack.ROOT / 'tests' / 'unit' / 'stored'


@pytest.fixture
def ends():
    writer = ring.JournalWriter()
    yield writer, ring.JournalReader(writer.descriptor, 0)
    os.close(writer.descriptor)


def test_journal_is_bounded_and_keeps_the_latest(ends):
    writer, reader = ends
    size, lane = os.fstat(writer.descriptor).st_size, writer.add_lane('g', (0, 2, 5), 60)
    for number in range(5000):
        call = codec.dumps(Call('all_reduce', size=(number,)))
        index = writer.append(lane, call, SiteCache().here().encoded, State.CALLING, 0)
    writer.set_state(index, State.WAITING)
    writer.set_state(index - 2 * ring.KEPT_ENTRIES, State.FAILED)  # long overwritten
    record = reader.read()
    assert [e.call.size[0] for e in record.entries] == list(range(5000))[-ring.KEPT_ENTRIES :]
    assert (record.entries[-1].number, record.entries[-1].state) == (4999, State.WAITING)
    assert record.entries[-1].site.frames[0].source.startswith('index = writer.append(')
    assert record.lanes['g'] == ((0, 2, 5), 5000, False, 60, '')
    assert os.fstat(writer.descriptor).st_size == size


def test_too_many_lanes_prove_nothing(ends):
    writer, reader = ends
    indices = [writer.add_lane(str(n), (0, 1), None) for n in range(ring.MOST_LANES + 1)]
    assert indices[-1] is None
    assert reader.read().unordered


def test_huge_batch_is_cut(ends):
    writer, reader = ends
    writer.write_batch(Batch(7, 'detail', (('x' * 100, True),) * 1000))
    assert 0 < len(reader.read().batch_at(7).images) < 1000


def hung_job(fault='skipped'):
    usual = [all_reduce((0, 1, 2), line) for line in (10, 20)]
    own = {'skipped': usual[1:], 'hung': ['hang'], 'healthy': usual}[fault]
    world = World([[usual, usual], [usual, usual], [usual, own]], False, False)
    list(world.run(random.Random(0)))
    return world.records(30)


def save(work_dir, records, run='20260101-000000.000-0123abcd'):
    folder = work_dir / store.FOLDER / run
    for rank, record in records.items():
        text = codec.dump_journal(codec.Journal(JOB, record, 0))
        store.write_whole(str(folder / store.journal_name(rank)), text)
    return folder


def explain(capsys, *arguments):
    status = main(['explain', *map(str, arguments)])
    return (status, *capsys.readouterr())


WHOLE = hung_job()[0]
TEXT = codec.dump_journal(codec.Journal(JOB, WHOLE, 0))


@given(st.integers(0, len(TEXT) - 2), st.sampled_from(['', '\0' * 50, '\n}\n[1]\n', '\n7\n']))
def test_torn_journal_keeps_its_newest_entries_or_says_why_not(length, rubbish):
    try:
        loaded = codec.load_journal(TEXT[:length] + rubbish)
    except ValueError as error:
        assert 'torn' in str(error)
    else:
        kept = loaded.record.entries
        assert kept == WHOLE.entries[len(WHOLE.entries) - len(kept) :]
        assert bool(loaded.damage) == (kept != WHOLE.entries)


@pytest.mark.parametrize(('fault', 'kind'), [('skipped', 'mismatch'), ('hung', 'stall')])
def test_explain_derives_a_verdict(fault, kind, tmp_path, capsys):
    save(tmp_path, hung_job(fault))
    status, out, _ = explain(capsys, tmp_path, '--json')
    assert (status, json.loads(out)['kind'], json.loads(out)['culprits']) == (0, kind, [2])
    assert 'The job was ended from outside.' in explain(capsys, tmp_path)[1]


def test_explain_does_not_pass_an_old_verdict_off_as_the_latest_runs(tmp_path, capsys):
    old = save(tmp_path, hung_job())
    (old / store.VERDICT).write_text(json.dumps({'format': 1, 'text': 'the old one'}))
    save(tmp_path, hung_job('healthy'), '20260102-000000.000-00000000')
    status, out, _ = explain(capsys, tmp_path)
    assert status == 0
    assert 'no verdict: the latest run ended normally after 2 steps' in out
    assert str(old) in out
    assert explain(capsys, old)[:2] == (0, 'the old one\n')


def test_explain_with_damaged_records(tmp_path, capsys):
    folder = save(tmp_path, hung_job())
    (folder / store.VERDICT).write_text('{"format": 1, "te')
    path = folder / 'rank0.journal'
    path.write_text(path.read_text()[:-20])
    (folder / 'rank1.journal').write_bytes(b'\xff\x00')
    status, out, err = explain(capsys, tmp_path)
    assert status == 0
    assert 'rank 2 skipped' in out
    assert 'No journal of rank 1' in out
    assert 'verdict.json: it is torn' in err
    assert 'rank0.journal: it is torn or truncated, so its oldest 1 entries' in err
    assert 'rank1.journal: it is empty, torn in its first line, or no journal' in err


def test_explain_with_a_newer_format(tmp_path, capsys):
    for path in save(tmp_path, hung_job()).iterdir():
        path.write_text(path.read_text().replace('"format": 4', '"format": 5'))
    status, out, err = explain(capsys, tmp_path)
    assert (status, out) == (2, '')
    assert 'it has format 5, and this version reads up to 4. Upgrade mmddp_guard' in err


@pytest.mark.parametrize('name', ['empty', 'missing', 'file', '\x1b[2J'])
def test_explain_without_records(name, tmp_path, capsys):
    (tmp_path / 'empty').mkdir()
    (tmp_path / 'file').touch()
    status, out, err = explain(capsys, tmp_path / name)
    assert (status, out) == (2, '')
    assert 'no records in' in err
    assert '\x1b' not in err


def test_stored_text_cannot_act_on_a_terminal(tmp_path, capsys):
    (tmp_path / store.VERDICT).write_text(json.dumps({'format': 1, 'text': 'a\x1b[2J\x9b\r\udc80'}))
    assert explain(capsys, tmp_path)[1] == 'a\\x1b[2J\\x9b\\r\\udc80\n'


def test_explain_needs_only_the_standard_library(tmp_path):
    save(tmp_path, hung_job())
    command = [sys.executable, '-S', '-m', 'mmddp_guard', 'explain', tmp_path]
    out = subprocess.check_output(command, env=stack.environment(), text=True)
    assert 'rank 2 skipped all_reduce(float32[])' in out


def test_records_of_format_1_still_open(tmp_path, capsys):
    """The files are those of a real run, and are never rewritten."""
    stored = json.loads(explain(capsys, STORED / 'format1', '--json')[1])
    for path in (STORED / 'format1').glob('*.journal'):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    _, out, err = explain(capsys, tmp_path, '--json')
    assert (stored['kind'], stored['culprits'], err) == ('mismatch', [2], '')
    assert [json.loads(out)[key] for key in ('kind', 'culprits', 'step')] == ['mismatch', [2], 4]


def test_records_of_format_2_still_open():
    """As those of format 1."""
    for rank in range(3):
        own = codec.load_journal((STORED / f'format2/rank{rank}.journal').read_text())
        assert (own.damage, own.record.step, own.facts['backend']) == ('', 4, 'gloo')
        assert [timing.step for timing in own.timings] == [1, 2, 3]


def test_site_always_fits_its_slot(tmp_path):
    name = str(tmp_path / ('图' * 80) / 'deep.py')
    source = 'def f(n):\n    return f(n - 1) if n else sites.here()\n'
    scope = {'sites': SiteCache()}
    exec(compile(source, name, 'exec'), scope)
    known = scope['f'](10)
    assert len(known.encoded) <= ring.SITE_BYTES
    assert codec.loads(Site, known.encoded) == known.site != Site()


@pytest.mark.parametrize('members', [range(0, 16384, 8), range(3, 4096, 2), [*range(700), 9000]])
def test_large_groups_fit_their_lane(members, ends):
    assert ends[0].add_lane('g', tuple(members), 60) == 0
    assert ends[1].read().lanes['g'].members == tuple(members)


def test_too_many_lanes_are_told_once(ends, caplog):
    recorder = Recorder(ends[0], ExceptionLog(ends[0]), 0)
    lanes = [recorder.lane(f'pair {n}', (0, n + 1)) for n in range(ring.MOST_LANES + 2)]
    assert (lanes.count(None), ends[1].read().unordered) == (2, True)
    assert caplog.text.count('than its journal holds') == 1


def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path, capsys):
    with (tmp_path / 'rank0.journal').open('wb') as file:
        file.truncate(65 * 2**20)
    assert 'larger than 64 MiB' in explain(capsys, tmp_path)[2]


def test_records_of_format_3_still_open(tmp_path, capsys):
    """As those of format 1."""
    stored = json.loads(explain(capsys, STORED / 'format3', '--json')[1])
    for path in (STORED / 'format3').glob('*.journal'):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    _, out, err = explain(capsys, tmp_path, '--json')
    assert (json.loads(out)['summary'], err) == (stored['summary'], '')


def test_objection_of_format_2_is_split_into_reason_and_fix():
    text = (STORED / 'format2/rank0.journal').read_text()
    text = text.replace('"objection": ""', '"objection": "they differ. Fix it. Soon."')
    assert codec.load_journal(text).record.objection == ('they differ', 'Fix it. Soon.')


def test_explain_finds_a_job_further_down(tmp_path, capsys):
    save(tmp_path / 'work_dirs/exp', hung_job())
    status, out, err = explain(capsys, tmp_path)
    assert status == 0
    assert 'rank 2 skipped all_reduce' in out
    assert 'work_dirs/exp' in err


def test_records_of_format_4_still_open():
    """As those of format 1."""
    journal = codec.load_journal((STORED / 'format4/stall.journal').read_text())
    assert journal.job.front_end == 'mmddp-guard run'
    assert journal.record.seen.worker_stack.frames[0].function == '__getitem__'
