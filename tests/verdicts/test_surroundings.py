"""What goes wrong around the guard is said plainly, and harms neither training nor a verdict."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from mmddp_guard import Guard
from mmddp_guard.comm import rendezvous
from tests.support import faults, launch, processes, verdicts
from tests.support.faults import line_of
from tests.support.marks import slow_on_new_torch


@pytest.fixture(params=['No space left', 'Read-only'])
def bad_disk(request, tmp_path):
    disk = tmp_path / 'disk'
    disk.mkdir()
    is_full = request.param == 'No space left'
    mount = ['mount', '-t', 'tmpfs', '-o', 'size=4k' if is_full else 'ro', 'tmpfs', disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip('needs the right to mount a tmpfs')
    try:
        if is_full:
            (disk / 'ballast').write_bytes(bytes(4096))
        yield disk, request.param
    finally:
        subprocess.run(['umount', '--lazy', disk], check=True)


def train_with_records_in(work_dir, fault, folder):
    os.environ['TMPDIR'] = str(folder)
    faults.train(fault, folder, work_dir=work_dir)


@slow_on_new_torch
def test_bad_disk_does_not_harm_training(bad_disk, tmp_path):
    disk, reason = bad_disk
    output = verdicts.finish(tmp_path, 3, train_with_records_in, disk, '', tmp_path)
    assert output.count('mmddp_guard: cannot write to') == 1, output
    assert reason in output


@slow_on_new_torch
def test_bad_disk_still_gives_a_verdict(bad_disk, tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_with_records_in, bad_disk[0], 'skipped', tmp_path)
    assert line_of('first') in stop.text
    assert f'Full record: {tmp_path}/mmddp_guard-' in stop.text


ODD = 'a\x1b[2J\x07 b\n\x9b图\udcff'


def train_on_odd_names(folder):
    note = Guard.note_images
    Guard.note_images = lambda guard, _, truths: note(guard, [f'{ODD}.jpg'], truths)
    train_with_records_in(folder / ODD, 'skipped', folder)


def test_odd_file_names_stay_text(tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_on_odd_names, tmp_path)
    assert r'no ground truth: a\x1b[2J\x07 b\n\x9b图\udcff.jpg' in stop.text
    assert not set('\x1b\x07\x9b') & set(stop.output)
    assert stop.verdict['ranks'][2]['images'][0]['path'] == f'{ODD}.jpg'


def train_with_a_stranger(folder):
    connect = rendezvous.connect_to_coordinator

    def after_a_stranger(rank, coordinator):
        assert coordinator.endpoint.address == '127.0.0.1'
        with socket.create_connection(coordinator.endpoint[:2]) as stranger:
            stranger.sendall(b'GET / HTTP/1.1\r\n' * 100)
        return connect(rank, coordinator)

    rendezvous.connect_to_coordinator = after_a_stranger
    faults.train('skipped', folder)


def test_stray_connection(tmp_path):
    stop = verdicts.stop(tmp_path, 3, train_with_a_stranger, tmp_path)
    assert stop.output.count('refused a connection from 127.0.0.1') == 1
    assert stop.verdict['culprits'] == [2]


def train_without_monitor(rank, folder):
    def kill_it():
        processes.wait_until((folder / 'struck').exists, 'the pause')
        for pid in processes.own_monitors():
            os.kill(pid, signal.SIGKILL)
        threading.Timer(1, (folder / 'go on').touch).start()

    if dist.get_rank() == rank:
        threading.Thread(target=kill_it).start()
    faults.train('pause', folder)


@pytest.mark.parametrize('rank', [0, 1])
@slow_on_new_torch
def test_training_outlives_a_monitor(rank, tmp_path):
    output = verdicts.finish(tmp_path, 3, train_without_monitor, rank, tmp_path)
    assert f"rank {rank}'s monitor has ended" in output


@slow_on_new_torch
def test_two_jobs_in_one_work_folder(tmp_path):
    folders = [tmp_path / name for name in ('healthy', 'faulty')]
    for folder in folders:
        folder.mkdir()
    job = (launch.run, 3, train_with_records_in, tmp_path / 'work', 'pause', folders[0])
    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(*job)
        processes.wait_until((folders[0] / 'struck').exists, 'the first job ran')
        try:
            verdicts.run(
                folders[1], 3, train_with_records_in, tmp_path / 'work', 'dtype', folders[1]
            )
        finally:
            (folders[0] / 'go on').touch()
    assert len(healthy.result()) == 3
    assert len(list(tmp_path.glob('work/mmddp_guard/*'))) == 2
    assert [verdict['culprits'] for verdict in verdicts.stored_verdicts(tmp_path)] == [[2]]
