"""A change of `braid up` that fails or is cut short is undone on every node."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from lab import (
    B1,
    BARE,
    RSH,
    SCRATCH,
    a_job_on,
    addresses,
    braid,
    doctor,
    firewall,
    lab,
    main,
    reach,
    root,
    run,
    same,
    states,
    wait_until,
)


def drop_large_packets(node):
    firewall(node, "meta length gt 1500 drop")


@lab(f"switch:3 {BARE}")
def a_failed_proof_puts_every_node_back():
    drop_large_packets(2)
    before = states()
    braid("up --yes", status=1, says="give --mtu 1500")
    same(states(), before)
    braid("up --yes --mtu 1500")
    braid("up", says="Nothing was changed")
    before = states()
    braid("up --yes --mtu 9000", status=1, says="every node is as it was")
    same(states(), before)


def agents_on(node):
    """Its agent comes first, and then the guardians."""
    mark = f"BRAID_ROOT={root(node)}\0".encode()
    found = []
    for folder in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with contextlib.suppress(OSError):
            if (folder / "cmdline").read_bytes().endswith(b"\0node\0") and mark in (
                folder / "environ"
            ).read_bytes():
                found.append(int(folder.name))
    return found


def stop_halfway(stop):
    """The proof cannot succeed, which holds `up` with its changes made."""
    drop_large_packets(2)
    before = states()
    with subprocess.Popen(
        ["braid", "up", "--yes", *reach()],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        wait_until(lambda: addresses(1)[B1])
        stop(process)
        said = process.stderr.read()
    assert process.returncode
    return before, said


@lab(f"ring:3 {BARE}")
def an_interrupt_puts_every_node_back():
    before, said = stop_halfway(lambda process: process.send_signal(signal.SIGINT))
    assert "interrupted; every node is as it was" in said, said
    same(states(), before)


@lab(f"ring:3 {BARE}")
def nodes_put_themselves_back_when_the_command_is_killed():
    before, _ = stop_halfway(lambda process: process.kill())
    wait_until(lambda: states() == before)


@lab(f"ring:3 {BARE}")
def a_node_that_is_lost_halfway_puts_itself_back():
    before, said = stop_halfway(lambda _: os.kill(agents_on(1)[0], signal.SIGKILL))
    assert "node1: lost" in said, said
    wait_until(lambda: states() == before)


def on_hearing(node, **hooks):
    """Has the node run a line for the shell just before its agent gets each such request."""
    cases = "".join(f"""*'"do":"{what}"'*) {line};; """ for what, line in hooks.items())
    plain = RSH.with_suffix(".plain")
    if not plain.exists():
        RSH.rename(plain)
    RSH.write_text(
        f'#!/bin/sh\n[ "$1" = node{node} ] || exec {plain} "$@"\n'
        f'while read -r line; do case $line in {cases}esac; printf "%s\\n" "$line"; done | '
        f'{plain} "$@"\n'
    )
    RSH.chmod(0o755)


@lab("ring:3 --addresses none")
def a_failure_while_the_change_is_being_kept_puts_every_node_back():
    folder = root(2) / "var/lib/braid"
    breaks = f"[ -f {folder} ] || {{ mv {folder} {folder}~; : >{folder}; }}"
    mends = f"[ -d {folder} ] || {{ rm {folder}; mv {folder}~ {folder}; }}"
    braid("up --yes", "node2,node1")
    before = states()
    for step in "commit", "remember":
        on_hearing(2, **{step: f"[ $once ] || {breaks}; once=1", "undo": mends})
        said = braid("up --yes", status=1, says="every node is as it was").stderr
        assert "node2: cannot write" in said, said
        same(states(), before)
    on_hearing(2, commit="exit")
    braid("up --yes", status=1, says="lost this late may have kept the change")
    same(states()[:2], before[:2])


@lab("pair --addresses none")
def an_interrupt_while_the_change_is_being_kept_comes_too_late():
    on_hearing(1, commit=f"kill -INT $(cat {SCRATCH}/pid); sleep 0.2")
    line = f'echo $$ >{SCRATCH}/pid; exec braid up --yes "$@"'
    run(["sh", "-c", line, "sh", *reach()], says="The fabric is up")
    doctor(flags="--passive")


@lab("pair --addresses none")
def a_request_or_reply_that_lacks_a_field_is_refused_with_its_name():
    plain = RSH.rename(RSH.with_suffix(".plain"))
    before = states()
    for line, says in [
        (f'sed -u s/persist/PERSIST/ | {plain} "$@"', "node1: persist is missing"),
        (f'{plain} "$@" | sed -u s/stopped/STOPPED/', "node1: in its reply, stopped is missing"),
    ]:
        RSH.write_text(f'#!/bin/sh\n[ "$1" = node1 ] || exec {plain} "$@"\n{line}\n')
        RSH.chmod(0o755)
        braid("up --yes", status=1, says=says)
        same(states(), before)


def cut_power():
    before, _ = stop_halfway(
        lambda _: [os.kill(pid, signal.SIGKILL) for pid in reversed(agents_on(1))]
    )
    return before


CUT_SHORT = "node1: an earlier `braid up` was cut short"


@lab(f"ring:3 {BARE}")
def after_a_power_cut_down_asks_before_it_undoes_what_was_on_trial():
    before = cut_power()
    halfway = states()
    doctor("up-cut-short node1", flags="--passive", advice=["not-joined node1"])
    braid("down", input="n\n", status=1, says=CUT_SHORT)
    with a_job_on(0):
        braid("down --yes", status=1, says="a job is running")
    same(states(), halfway)
    braid("down --yes", says=CUT_SHORT)
    same(states(), before)


@lab(f"ring:3 {BARE}")
def after_a_power_cut_up_asks_before_it_undoes_what_was_on_trial():
    before = cut_power()
    halfway = states()
    braid("up --dry-run", says="would be undone first")
    braid("up", input="n\n", status=1, says=CUT_SHORT)
    with a_job_on(0):
        braid("up --yes", status=1, says="a job is running")
    same(states(), halfway)
    key = next(root(1).rglob("cluster.key"))
    key.write_text("mine")
    braid("up --yes", status=1, says=f"{key} was edited after")
    braid("up --force", input="y\nn\n", status=1, says="nothing more was changed")
    same(states(), before)


main()
