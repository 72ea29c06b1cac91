"""Slurm's configuration files for the testbed."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from testbed import cgroups
from testbed.waiting import SLOWDOWN

NODES = ("n1", "n2")
SPARE = "n3"

# cred_expire sets how long a requeued job waits: about three minutes by default. config_overrides
# lets a node claim more CPUs and memory than the machine has.
_SLURM_CONF = """\
ClusterName=testbed
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge/socket,cred_expire={cred_expire}
MessageTimeout={patience}
BatchStartTimeout={patience}
StateSaveLocation={folder}/controller
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdLogFile={logs}/%n-steps.log
MailProg=/bin/true
MpiDefault=none
ReturnToService=2
MinJobAge=3600
KillWait=10

SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/cgroup

GresTypes=gpu
{nodes}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=high Nodes=ALL PriorityTier=10 PreemptMode=OFF
"""

_CGROUP_CONF = """\
CgroupPlugin={plugin}
ConstrainRAMSpace=yes
"""

_ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass={folder}/munge/socket
"""

_SLURMDBD_CONF = """\
AuthInfo=socket={folder}/munge/socket
DbdHost=login
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
PidFile=/run/slurmdbd.pid
"""

_UNASSIGNED_MAJOR = 240  # reserved for local use, so no driver answers


def write(etc: Path, folder: Path, logs: Path, extra: str, nodes: Mapping[str, str]) -> None:
    """Configure Slurm in `etc`, to keep its state in `folder`."""
    for made in (etc, folder / "controller", folder / "munge"):
        made.mkdir(parents=True, exist_ok=True)
    for index in range(2):
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.makedev(_UNASSIGNED_MAJOR, index))
    (folder / "munge/key").touch(0o600)
    (folder / "munge/key").write_bytes(os.urandom(128))
    lines = (
        f"NodeName={name} Port={port} CPUs=32 RealMemory=65536 Gres=gpu:2 {settings}"
        for port, (name, settings) in enumerate(nodes.items(), start=6821)
    )
    times = {"cred_expire": 5 * SLOWDOWN, "patience": 10 * SLOWDOWN}
    text = _SLURM_CONF.format(folder=folder, logs=logs, nodes="\n".join(lines), **times)
    (etc / "slurm.conf").write_text(f"{text}{extra}\n")
    plugin = "cgroup/v2\nIgnoreSystemd=yes" if cgroups.only_v2() else "cgroup/v1"
    (etc / "cgroup.conf").write_text(_CGROUP_CONF.format(plugin=plugin))
    (etc / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")


def add_accounting(etc: Path, folder: Path, release: Path | None) -> None:
    (folder / "database").mkdir()
    with (etc / "slurm.conf").open("a") as conf:
        conf.write(_ACCOUNTING.format(folder=folder))
    plugins = f"PluginDir={release}/plugins\n" if release else ""
    (etc / "slurmdbd.conf").touch(0o600)
    (etc / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(folder=folder) + plugins)
