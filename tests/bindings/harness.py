"""Outside programs, each with a time limit and none left behind."""

import itertools
import os
import shlex
import socket
import subprocess
import time
from pathlib import Path

import meshd

PATIENCE = 90
ROOT = Path(__file__).parents[2]
PROGRAMS = Path(os.environ["MESH_TEST_PROGRAMS"])
PREFIX = Path(os.environ["MESH_TEST_PREFIX"])
WITH_A_GPU = {
    "LD_LIBRARY_PATH": os.environ["MESH_TEST_STAND_IN"],
    "CUDA_VISIBLE_DEVICES": "0",
    "STAND_IN_VERSION": "13000",
    "NVCC": str(Path(os.environ["MESH_TEST_CUDA"]) / "bin/nvcc"),
}


def eventually(what, condition):
    """Polls until `condition` gives something."""
    began = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() - began < PATIENCE, f"gave up waiting for {what}"
        time.sleep(0.002)
    return value


def run(*command, **variables):
    """Its standard output."""
    ended = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def pkg_config(*options):
    path = str(PREFIX / "lib/pkgconfig")
    return shlex.split(run("pkg-config", *options, "meshd", PKG_CONFIG_PATH=path))


def build(program, *arguments):
    """Compiles strict C, and links it with the shared library."""
    strict = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{PREFIX}/lib"]
    run("cc", *strict, "-o", program, *arguments, *pkg_config("--cflags", "--libs"))
    return program


class Process(subprocess.Popen):
    def __init__(self, command, log, variables):
        self.log = log
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
        with log.open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            super().__init__(command, env=environment, **streams)

    def output(self):
        return self.log.read_text()

    def await_output(self, text):
        eventually(repr(text), lambda: text in self.output() or self.poll() is not None)
        assert text in self.output()

    def finish(self, code=0):
        """All that it printed."""
        assert self.wait(PATIENCE) == code, self.output()
        return self.output()


class Processes:
    """They are killed when the test ends."""

    def __init__(self, stack, root):
        self.stack, self.root, self.numbers = stack, root, itertools.count()

    def start(self, *command, **variables):
        log = self.root / f"{next(self.numbers)}.log"
        process = self.stack.enter_context(Process(command, log, variables))
        self.stack.callback(process.kill)
        return process


class Fleet:
    """With every member up. Unless `flags` say otherwise, a busy machine evicts nobody."""

    def __init__(self, processes, size, flags, gpus=()):
        self.processes, self.gpus, root = processes, gpus, processes.root
        self.dirs = [root / str(member) for member in range(size)]
        run(PROGRAMS / "mesh", "keygen", root / "key")
        members = ",".join(self.reserve_port() for _ in self.dirs)
        usual = [PROGRAMS / "meshd-uring", f"--members={members}", f"--key={root}/key", *flags]
        if not any(flag.startswith("--dead-time") for flag in flags):
            usual.append("--dead-time=300s")
        self.daemons = [
            self.start_daemon(
                member, *usual, f"--id={member}", f"--dir={dir}", f"--state-dir={dir}-state"
            )
            for member, dir in enumerate(self.dirs)
        ]
        for member in range(size):
            self.await_status(member, lambda it: all(m.state == "up" for m in it.members))

    def start_daemon(self, member, *command):
        return self.processes.start(*command, **(WITH_A_GPU if member in self.gpus else {}))

    def kill(self, member):
        self.daemons[member].kill()
        self.daemons[member].wait(PATIENCE)

    def restart(self, member):
        """With SIGKILL."""
        self.kill(member)
        self.daemons[member] = self.start_daemon(member, *self.daemons[member].args)

    def reserve_port(self):
        """A socket that is bound and does not listen keeps the port from other tests."""
        held = self.processes.stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{held.getsockname()[1]}"

    def start(self, member, *command):
        """A participant on that member."""
        return self.processes.start(*command, MESH_DIR=str(self.dirs[member]))

    def await_status(self, member, holds):
        def look():
            try:
                status = meshd.status(self.dirs[member])
            except meshd.NoDaemonError:
                return None
            return holds(status) and status

        return eventually(f"the status of member {member}", look)

    def await_group(self, member, holds):
        return self.await_status(member, lambda it: it.groups and holds(it.groups[0])).groups[0]
