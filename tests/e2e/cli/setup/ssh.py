"""Fresh boxes over real sshd and sudo: a password, unknown host keys, no braid, and no list of
hosts. Each node's /home and the files that name its user are mounted for it alone, in the lab."""

import os
import pty
import re
import select
import shutil
import sys
from pathlib import Path

from lab import (
    A0,
    B1,
    BUILD,
    PATIENCE,
    SCRATCH,
    SKIPPED,
    addresses,
    guard,
    lab,
    main,
    nodes,
    on,
    run,
    same,
)

PASSWORD = "lab pass"
HASH = (
    "$6$braidlab$XqkD06LGDlHFiXOeTHWT.jHM6G9k"
    "99JBEDY4tG3G2scM8PGTRteCgOjyOaNmmy59zjBJA.s..TwDP71lEYr8e."
)
USER = 4242


def entry(node):
    files = ("passwd", "group", "shadow", "sudoers", "ssh")
    mounts = "".join(f"mount --bind {SCRATCH}/{node}/{name} /etc/{name} && " for name in files)
    return f"{mounts}mount --bind {SCRATCH}/{node}/home /home && "


def install(node):
    box = SCRATCH / str(node)
    (box / "ssh").mkdir(parents=True)
    (box / "home/owner").mkdir(parents=True)
    os.chown(box / "home/owner", USER, USER)
    (box / "passwd").write_text(
        "root:x:0:0::/:/bin/sh\nsshd:x:99:99::/:/bin/false\n"
        f"owner:x:{USER}:{USER}::/home/owner:/bin/sh\n"
    )
    (box / "group").write_text(f"root:x:0:\nowner:x:{USER}:\n")
    (box / "shadow").write_text(f"root:*:19000::::::\nowner:{HASH}:19000::::::\n")
    (box / "sudoers").write_text("Defaults !fqdn\nowner ALL=(ALL) ALL\n")
    (box / "ssh/sshd_config").write_text(
        "PidFile none\nKexAlgorithms curve25519-sha256\nHostKey /etc/ssh/ssh_host_ed25519_key\n"
    )
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", box / "ssh/ssh_host_ed25519_key"])
    on(node, f"{entry(node)}mkdir -p /run/sshd && {shutil.which('sshd')}")


def as_owner(node, line):
    state = "/home/owner/state"
    return [
        "braid",
        "lab",
        "exec",
        f"node{node}",
        f"{entry(node)}cd /home/owner && exec setpriv --reuid {USER} --regid {USER} --clear-groups "
        f"env -i HOME=/home/owner PATH=/usr/bin:/bin BRAID_DEVICE=cpu "
        f"BRAID_STATE_DIR={state} {line}",
    ]


def at_a_terminal(node, line):
    """Answers as the owner would. Returns the questions, and all that was shown."""
    guard()
    answers = {
        r"\(yes/no[^)]*\)\? $": "yes",
        r"'s password: $": PASSWORD,
        r"\[sudo\].*: $": PASSWORD,
        r"\[y/N\] $": "y",
    }
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvp("braid", as_owner(node, line))
    shown, asked, start = "", [], 0
    while select.select([terminal], [], [], PATIENCE / 2)[0]:
        try:
            shown += os.read(terminal, 4096).decode(errors="replace")
        except OSError:
            break
        for kind, (pattern, answer) in zip(
            ("key", "login", "sudo", "confirm"), answers.items(), strict=True
        ):
            if re.search(pattern, shown[start:]):
                os.write(terminal, f"{answer}\n".encode())
                asked.append(kind)
                start = len(shown)
    else:
        raise AssertionError(f"it hangs:\n{shown}")
    assert os.waitpid(pid, 0)[1] == 0 and PASSWORD not in shown, shown
    return sorted(asked), shown


def home(node):
    return SCRATCH / f"{node}/home/owner"


@lab("ring:4 --addresses none --rate 100M")
def fresh_boxes_go_up_and_down_from_one_of_them():
    for node in nodes():
        install(node)
    (home(0) / "bin").mkdir()
    for name in "braid", "libnccl.so.2":
        shutil.copy(BUILD / name, home(0) / "bin")
    (home(2) / ".ssh").mkdir(0o700)
    keys = home(2) / ".ssh/authorized_keys"
    keys.write_text("# the owner's, with no newline")
    for path in keys, keys.parent:
        os.chown(path, USER, USER)

    asked, shown = at_a_terminal(0, "bin/braid up")
    same(asked, ["confirm", "key", "key", "key", "login", "sudo"])
    assert "a ring of 4" in shown and "SHA256:" in shown and "cannot" not in shown, shown
    assert all(addresses(node)[A0] and addresses(node)[B1] for node in nodes())
    staged = next(home(2).glob(".cache/braid/builds/*/braid"))
    same((staged.parent / "libnccl.so.2").read_bytes(), (BUILD / "libnccl.so.2").read_bytes())
    assert not any(
        PASSWORD.encode() in path.read_bytes()
        for path in SCRATCH.glob("*/home/**/*")
        if path.is_file()
    )

    # From another node, with no terminal, and so with keys alone and no root.
    braid = Path("/home/owner") / staged.relative_to(home(2))
    same(run(as_owner(2, "ssh -o BatchMode=yes node0 hostname")).stdout, "node0\n")
    assert re.search(
        "ok +collective", run(as_owner(2, f"{braid} doctor"), says="a ring of 4").stdout
    )

    with (home(1) / ".ssh/authorized_keys").open("a") as file:
        file.write("# added later\n")
    asked, shown = at_a_terminal(2, f"{braid} down")
    same(asked, ["confirm", "sudo"])
    assert not any(addresses(node)[A0] for node in nodes())
    same(keys.read_text(), "# the owner's, with no newline")
    same((home(1) / ".ssh/authorized_keys").read_text(), "# added later\n")
    assert not (home(3) / ".ssh").exists()


if os.geteuid() != 0 or not all(
    Path(path).exists() for path in ("/usr/sbin/sshd", "/usr/bin/sudo")
):
    print("skipped: setup_ssh needs root, sshd and sudo")
    sys.exit(SKIPPED)
main()
