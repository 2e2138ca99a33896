"""The router: DHCP and DNS for the LAN, DHCP for the fabric's switch, and a Docker registry."""

import os
import signal

from .machine import Machine
from .network import HALVES, MANAGEMENT, mac_of
from .process import wait_until

# Clear of 192.168.0.0/21, which NVIDIA's ring takes for its cables.
LAN = "192.168.50"
SWITCH_LAN = "192.168.100"
ROUTER = f"{LAN}.1"
REGISTRY = f"{ROUTER}:5000"

START = f"""
ip link set lo up
ip address add {ROUTER}/24 dev {MANAGEMENT}
ip address add {SWITCH_LAN}.254/24 dev {HALVES[0][0]}
ip link set {MANAGEMENT} up
ip link set {HALVES[0][0]} up
exec /usr/sbin/dnsmasq --keep-in-foreground --no-resolv --no-hosts --no-ping --local=/#/ \
    --dhcp-authoritative --dhcp-hostsfile=/etc/leases --dhcp-ignore-clid \
    --dhcp-range={LAN}.100,{LAN}.199,12h \
    --dhcp-range=set:switch,{SWITCH_LAN}.100,{SWITCH_LAN}.199,12h \
    --dhcp-option=tag:switch,option:router --dhcp-option=tag:switch,option:dns-server \
    --dhcp-ignore-names --log-facility=/var/log/dnsmasq.log
"""
REGISTRY_CONFIG = f"""
version: 0.1
storage: {{filesystem: {{rootdirectory: /var/lib/docker-registry}}}}
http: {{addr: "{REGISTRY}"}}
"""


class Router(Machine):
    init = ("/bin/sh", "-ec", START)
    number = 0
    devices = (MANAGEMENT, HALVES[0][0])

    def __init__(self, network):
        super().__init__("router", network)
        self._leases, self._registry = {}, None
        self.write("/etc/leases", "")
        self.power_on()
        wait_until(lambda: self.exists("/run/dnsmasq.pid"), "the router", pause=0.05)

    def reserve(self, machine, address):
        self._leases[machine] = f"{mac_of(machine, MANAGEMENT)},{address},{machine.name}\n"
        self.write("/etc/leases", "".join(self._leases.values()))
        os.kill(self.pid, signal.SIGHUP)

    def serve_registry(self):
        if self._registry:
            return
        self.write("/etc/registry.yml", REGISTRY_CONFIG)
        self._registry = self.start("docker-registry serve /etc/registry.yml", "root")
        self.root(f"curl -sf --retry 60 --retry-delay 1 --retry-connrefused {REGISTRY}/v2/")
