"""One machine: an overlay of the Debian system, booted in namespaces of its own."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

from . import sandbox
from .process import PATIENCE, Process, children, wait_until
from .sandbox import HERE, host

USER = "me"
PASSWORD = "open sesame"
HOME = f"/home/{USER}"
# What `talk` types at which prompt, unless it is told otherwise.
ANSWERS = {r"[Pp]assword[^\n]*:": PASSWORD, r"\[[yY]/[nN]\]": "y", r"\(yes/no[^\n]*\?": "yes"}


def line_of(command):
    return command if isinstance(command, str) else shlex.join(map(str, command))


class Machine:
    """A command is a line of shell, or a list of words. Relative paths start at the home."""

    init = ("/lib/systemd/systemd",)

    def __init__(self, name, network):
        self.name, self.network = name, network
        self.folder = network.folder / name
        self.cgroup = sandbox.cgroup_of(sandbox.folder()) / f"{network.folder.name}-{name}"
        self.pid = self._unshare = None
        self._started = []
        self.make_disk()

    def __str__(self):
        return self.name

    def make_disk(self):
        for part in ("root", "upper", "work"):
            (self.folder / part).mkdir(parents=True)
        # Volatile, since a sync on the node would otherwise write out all of the host's disk.
        layers = f"lowerdir={sandbox.system()}/root,upperdir=upper,workdir=work,volatile"
        host("mount", "-t", "overlay", "-o", layers, "overlay", "root", cwd=self.folder)
        self.write("/etc/hostname", f"{self.name}\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")

    def erase_disk(self):
        self.power_cut()
        host("umount", "--recursive", self.folder / "root")
        host("rm", "-rf", "--one-file-system", self.folder)

    def start(self, command, user=USER, terminal=False, stdin=subprocess.PIPE):
        """On a machine that is off, only root's commands run, in a chroot."""
        line = line_of(command)
        title = f"{user}@{self.name}: {line}"
        if terminal:
            line = shlex.join(["script", "--quiet", "--return", "--command", line, "/dev/null"])
        if self.pid:
            words = [HERE / "enter", self.cgroup, user, line]
            process = Process(words, title, 1 + (user != "root") + terminal, stdin)
            self._started.append(process)
            return process
        assert user == "root", f"{self.name} is off"
        shell = ["env", "-i", "PATH=/usr/sbin:/usr/bin", "bash", "-c", line]
        return Process(["chroot", self.folder / "root", *shell], title, stdin=stdin)

    def run(self, command, status=0, says="", input="", user=USER, timeout=PATIENCE):
        process = self.start(command, user)
        process.type(input)
        return process.finish(status, says, timeout)

    def root(self, command, **options):
        return self.run(command, user="root", **options)

    def talk(self, command, answers=None, status=0, says="", user=USER, timeout=PATIENCE):
        """Runs a command on a terminal, and answers its prompts. All its output is in stdout."""
        process = self.start(command, user, terminal=True)
        return process.answer(ANSWERS | (answers or {}), timeout).finish(status, says)

    def read(self, path):
        return self.root(["cat", Path(HOME, path)]).stdout

    def exists(self, path):
        return self.root(["stat", Path(HOME, path)], status=None).status == 0

    def write(self, path, content, mode=0o644):
        """`content` is text, bytes or a Path of the host. A file in the home is the user's."""
        path = Path(HOME, path)
        words = ["sh", "-c", 'mkdir -p "${1%/*}/" && rm -f "$1" && cat >"$1" && chmod $2 "$1"']
        words += ["sh", path, f"{mode:o}"]
        if path.is_relative_to(HOME):
            words = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", *words]
        self.root(words, input=content.read_bytes() if isinstance(content, Path) else content)

    def share(self, folder):
        """Shows a folder of the host at the same path, read-only. Call it before the boot."""
        self.root(["mkdir", "-p", folder])
        host("mount", "--bind", "--read-only", folder, f"{self.folder}/root{folder}")

    def power_on(self):
        self.cgroup.mkdir()
        namespaces = ["--mount", "--pid", "--uts", "--ipc", "--net", "--fork"]
        self._unshare = subprocess.Popen(
            ["setsid", "unshare", *namespaces, HERE / "boot", self.folder, self.cgroup, *self.init],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        said = self._unshare.stdout.readline()
        assert said == b"mounted\n", f"{self.name} did not boot: {said.decode()}"
        (self.pid,) = children(self._unshare.pid)
        self.network.attach(self)
        self._unshare.stdin.write(b"\n")
        self._unshare.stdin.close()

    def _wait_until_off(self):
        def is_off():
            # nsenter stops when its command is stopped, as a shutdown does to all. The machine
            # cannot end until it goes on, and collects that command.
            for process in self._started:
                process.resume()
            return self._unshare.poll() is not None

        wait_until(is_off, f"{self.name} to go off", pause=0.05)
        self._started.clear()

    def power_cut(self):
        """Ends every process at once. What they wrote is kept, even if it was not synced."""
        if not self.pid:
            return
        self.network.detach(self)
        if self._unshare.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        self._wait_until_off()
        self._unshare.stdout.close()
        self.pid = None
        self.network.settle()
        events = self.cgroup / "cgroup.events"
        wait_until(lambda: "populated 0" in events.read_text(), f"{self.name} to stop", pause=0.02)
        host("find", self.cgroup, "-depth", "-type", "d", "-delete")
