"""The wires between machines: a bridge for the LAN, one for the switch, and one for each cable."""

import itertools
import subprocess
from pathlib import Path

from . import sandbox

MANAGEMENT = "enP7s7"
# By port, and then by half.
HALVES = (("enp1s0f0np0", "enP2p1s0f0np0"), ("enp1s0f1np1", "enP2p1s0f1np1"))
SWITCH = "switch"
LLDP = "0x4000"


def ip(*lines, check=True):
    script = "".join(f"link {line}\n" for line in lines)
    quiet = None if check else subprocess.DEVNULL
    subprocess.run(
        ["ip", "-force", "-batch", "-"], input=script, text=True, check=check, stderr=quiet
    )


def mac_of(machine, device):
    return f"02:00:00:00:{machine.number:02x}:{machine.devices.index(device):02x}"


class Network:
    _serials = itertools.count()

    def __init__(self):
        self._serial = next(self._serials)
        self.folder = sandbox.folder() / str(self._serial)
        self._machines, self._bridges = [], []
        # The far end of each plugged (machine, port): another of them, or SWITCH.
        self.cables = {}
        # Otherwise the bridges would speak on the wires, and judge what crosses them.
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        for path in Path("/proc/sys/net/bridge").glob("bridge-nf-call-*"):
            path.write_text("0")
        self._lan, self._switch = self._bridge("lan"), self._bridge(SWITCH)
        self._lan_carrier = True

    def _bridge(self, name, options=""):
        name = f"{name}.{self._serial}"
        if name not in self._bridges:
            self._bridges.append(name)
            ip(f"add {name} up type bridge mcast_snooping 0 {options}")
        return name

    def _socket(self, machine, device):
        """The end of a machine's veth that lies outside it."""
        return f"m{machine.number}d{machine.devices.index(device)}.{self._serial}"

    def attach(self, machine):
        """Gives a machine that is starting its devices, all down, as after a power-on."""
        self._machines.append(machine)
        ip(
            *(
                f"add {self._socket(machine, device)} mtu 9216 type veth peer {device} "
                f"address {mac_of(machine, device)} mtu 1500 netns {machine.pid}"
                for device in machine.devices
            )
        )
        self.settle()

    def detach(self, machine):
        self._machines.remove(machine)
        # The kernel may be deleting them too, with the machine's namespace.
        ip(*(f"delete {self._socket(machine, device)}" for device in machine.devices), check=False)

    def _wire_of(self, end):
        far = self.cables.get(end)
        if far == SWITCH:
            return self._switch
        if not far or not far[0].pid:
            return None
        machine, port = min(end, far, key=lambda end: (end[0].number, end[1]))
        return self._bridge(f"cable{machine.number}p{port}", f"group_fwd_mask {LLDP}")

    def settle(self):
        """Joins each device to its wire. With no cable, or the far end off, it has no carrier."""
        lines = []
        for machine in self._machines:
            wires = {MANAGEMENT: self._lan if self._lan_carrier else None}
            for port, halves in enumerate(HALVES):
                wires |= dict.fromkeys(halves, self._wire_of((machine, port)))
            for device in machine.devices:
                state = f"master {wires[device]} up" if wires[device] else "nomaster down"
                lines.append(f"set {self._socket(machine, device)} {state}")
        ip(*lines)

    def cable(self, end, far):
        """Each end is (node, port); the far one may be SWITCH."""
        assert end not in self.cables and far not in self.cables, "the port has a cable"
        self.cables[end] = far
        if far != SWITCH:
            self.cables[far] = end
        self.settle()

    def pull(self, end):
        """Takes a cable away, and returns its far end."""
        far = self.cables.pop(end)
        self.cables.pop(far, None)
        self.settle()
        return far

    def set_lan(self, works, carrier):
        self._lan_carrier = carrier
        ip(f"set {self._lan} {'up' if works else 'down'}")
        self.settle()

    def close(self):
        ip(*(f"delete {name}" for name in self._bridges))
