"""A real SLURM cluster of one machine, in a network namespace of its own, so that nothing listens outside."""

import os
import shutil
import socket
import subprocess

from support.command import wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip", "unshare", "nsenter")


def why_not():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"it needs {', '.join(missing)}, which .ci/run installs"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        return "it needs root, for a network namespace"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder, self._processes = folder, []
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        self._processes.append(holder)
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        # SLURM resolves no address on a machine that has only `lo`.
        for step in (
            "link set lo up",
            "link add name near type veth peer name far",
            "address add 127.1.0.1/32 dev near",
            "link set near up",
        ):
            self.run("ip", *step.split())

        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmUser": "root",
            "AuthType": "auth/munge",
            "AuthInfo": f"socket={folder}/munge.sock,cred_expire=5",  # a requeued job waits this long
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "JobAcctGatherType": "jobacct_gather/none",
            "MpiDefault": "none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "sched_interval=1",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "node.pid",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "KillWait": 5,
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
            "PartitionName": "all Nodes=ALL Default=YES State=UP",
        }
        (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in ("state", "spool"):
            (folder / name).mkdir()
        self.run("mungekey", "--create", "--keyfile", folder / "munge.key")
        munge = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        self._serve("munged", "--foreground", "--force", *(f"--{o}={folder}/munge.{end}" for o, end in munge.items()))
        wait_for((folder / "munge.sock").exists)
        self._serve("slurmctld", "-D")
        self._serve("slurmd", "-D")
        wait_for(lambda: "idle" in self.run("sinfo", check=False))

    def run(self, *command, check=True, cwd=None, env=None):
        environment = self._environment | (env or {})
        done = subprocess.run(
            [*self._inside, *map(str, command)], env=environment, cwd=cwd, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def job(self, number):
        return dict(
            field.split("=", 1) for field in self.run("scontrol", "show", "job", number).split() if "=" in field
        )

    def stop(self):
        if len(self._processes) == 4:
            self.run("scancel", "--partition=all", check=False)
            wait_for(lambda: not self.run("squeue", "--noheader", check=False))
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def _serve(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            self._processes.append(
                subprocess.Popen([*self._inside, *command], env=self._environment, stdout=log, stderr=log)
            )
