"""A real Slurm cluster of two nodes, whose daemons run in a network namespace of the test's."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time

import pytest

from tests.support import processes
from tests.support.launchers import Command

NODES = ('node1', 'node2')
GPUS = 4
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
# A requeued job waits for this many seconds.
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=16 Gres=gpu:{gpus}
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6821
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port=6822
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder, namespace):
        # Not `ip netns exec`, which hides /sys/fs/cgroup. slurmd does not start without it.
        self.folder, self._enter = folder, ['nsenter', f'--net=/run/netns/{namespace}']
        self._variables = {'SLURM_CONF': str(folder / 'slurm.conf')}

    def start(self, words, folder, name, **variables):
        return Command([*self._enter, *words], folder, name, **self._variables, **variables)

    def run(self, *words):
        environment = {**os.environ, **self._variables}
        return subprocess.check_output(
            [*self._enter, *words], cwd=self.folder, env=environment, text=True
        )

    def field(self, job, name):
        return self.run('squeue', '-h', '--states=all', f'--job={job}', f'--Format={name}').strip()

    def wait_for_end(self, job):
        """Return the job's last state, such as COMPLETED."""
        deadline = time.monotonic() + 3 * processes.DEADLINE
        while self.field(job, 'State') in ('PENDING', 'RUNNING', 'COMPLETING'):
            assert time.monotonic() < deadline, 'the job never ended'
            time.sleep(1)
        return self.field(job, 'State')


@contextlib.contextmanager
def cluster(folder, namespace):
    if not all(map(shutil.which, ('slurmctld', 'slurmd', 'sbatch'))):
        pytest.skip('needs slurmctld, slurmd and slurm-client')
    for name in ('state', *NODES):
        (folder / name).mkdir(parents=True)
    host = socket.gethostname().partition('.')[0]
    config = CONFIG.format(folder=folder, host=host, user=getpass.getuser(), gpus=GPUS)
    (folder / 'slurm.conf').write_text(config)
    for number in range(GPUS):  # Slurm counts a GPU only if it has a device file
        (folder / f'gpu{number}').symlink_to('/dev/null')
    (folder / 'gres.conf').write_text(f'Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n')
    slurm = Cluster(folder, namespace)
    daemons = {'controller': ['slurmctld', '-D', '-i']}
    daemons.update({f'{node}.log': ['slurmd', '-D', '-N', node] for node in NODES})
    with contextlib.ExitStack() as stack:
        for name, words in daemons.items():
            stack.enter_context(slurm.start(words, folder, name))
        slurm.run('srun', f'--nodes={len(NODES)}', f'--immediate={processes.DEADLINE}', 'true')
        yield slurm
