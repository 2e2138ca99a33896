"""What lab.py runs on each node: `on_node.py JOB ARGUMENT...` prints a line of JSON."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from command import wait_until

NODE = int(os.environ["BRAID_LAB_NODE"])
RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
SCRATCH = Path(os.environ["BRAID_LAB_SCRATCH"])
NET = Path("/sys/class/net")
PORT = 5000
FIRST = "enp1s0f0np0"
ARP = 0x0806
EXPERIMENTAL_ETHERTYPE = 0x88B5
barriers = itertools.count()


def barrier():
    number = next(barriers)
    (SCRATCH / f"{number}.{RANK}").touch()
    wait_until(lambda: len(list(SCRATCH.glob(f"{number}.*"))) == SIZE)


def lab(*words):
    return subprocess.run(["braid", "lab", *words], check=True, stdout=subprocess.PIPE).stdout


def read(device, name):
    return (NET / device / name).read_text().strip()


def label(device):
    """NODE.PORT.HALF, worked out from sysfs as on a Spark, or NODE.NAME."""
    if not (NET / device / "device").exists():
        return f"{NODE}.{device}"
    domain = int((NET / device / "device").resolve().name.split(":")[0])
    return f"{NODE}.{read(device, 'phys_port_name')[1]}.{domain // 2}"


def look():
    devices = {
        label(path.name): {
            "name": path.name,
            "mtu": int(read(path.name, "mtu")),
            "carrier": read(path.name, "carrier") == "1",
        }
        for path in NET.iterdir()
    }
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    ipv6 = Path("/proc/net/if_inet6")
    return {
        "host": socket.gethostname(),
        "address": socket.gethostbyname(socket.gethostname()),
        "environment": dict(os.environ),
        "devices": devices,
        "defaults": [route[0] for route in routes if route[1] == "00000000"],
        "ipv6": ipv6.read_text().split()[5::6] if ipv6.exists() else [],
    }


def listen(*steps):
    """After each step, such as "cut 0.1": whose broadcasts each device hears, and its carrier."""
    results = []
    for step in steps:
        if step and RANK == 0:
            lab(*step.split())
        barrier()
        taps = {}
        for path in NET.iterdir():
            if path.name != "lo":
                taps[path.name] = tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
                tap.bind((path.name, EXPERIMENTAL_ETHERTYPE))
                tap.setblocking(False)
        barrier()
        lit = [device for device in taps if read(device, "carrier") == "1"]
        for device in lit:
            everyone = (device, EXPERIMENTAL_ETHERTYPE, 0, 0, b"\xff" * 6)
            taps[device].sendto(label(device).encode(), everyone)
        barrier()  # A frame crosses veths and bridges before sendto returns.
        results.append({label(name): drain(taps[name]) if name in lit else None for name in taps})
        barrier()
    return results


def drain(tap):
    heard = []
    try:
        while True:
            heard.append(tap.recv(100).decode("latin-1"))
    except BlockingIOError:
        return sorted(heard)


def ask(address):
    """How many devices answer node 0's ARP request for an address on its first cable."""
    answers = 0
    if NODE == 0:
        request = bytes.fromhex("0001 0800 06 04 0001" + read(FIRST, "address").replace(":", ""))
        request += socket.inet_aton("10.100.0.1") + bytes(6) + socket.inet_aton(address)
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
            tap.bind((FIRST, ARP))
            tap.setblocking(False)
            tap.sendto(request, (FIRST, ARP, 0, 0, b"\xff" * 6))
            answers = len(drain(tap))
    return answers


def pour(size, *flows):
    """Sends `size` bytes on each flow, such as 0.0.1>1.1.1, at once. Gives when, by the clock."""
    report = json.loads(lab("report"))
    halves = {
        f"{node['node']}.{device['port']}.{device['half']}": device
        for node in report["nodes"]
        for device in node["devices"]
    }
    times, threads = [], []

    def send(device, address, port):
        with socket.socket() as stream:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            times.append(time.monotonic())
            stream.connect((address, port))
            stream.sendall(bytes(int(size)))

    def receive(listener):
        with listener, listener.accept()[0] as stream, stream.makefile("rb") as file:
            if len(file.read()) == int(size):
                times.append(time.monotonic())

    for port, flow in enumerate(flows, PORT):
        source, sink = flow.split(">")
        if source.startswith(f"{NODE}."):
            arguments = (halves[source]["name"], halves[sink]["address"].split("/")[0], port)
            threads.append(threading.Thread(target=send, args=arguments))
        if sink.startswith(f"{NODE}."):
            # Where two ports share a subnet, the routes alone would answer through the wrong one.
            listener = socket.create_server(("", port))
            device = halves[sink]["name"].encode()
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
            threads.append(threading.Thread(target=receive, args=(listener,)))
    barrier()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return times


if __name__ == "__main__":
    result = {"ask": ask, "look": look, "listen": listen, "pour": pour}[sys.argv[1]](*sys.argv[2:])
    for turn in range(SIZE):
        if turn == RANK:
            print(json.dumps(result), flush=True)
        barrier()
