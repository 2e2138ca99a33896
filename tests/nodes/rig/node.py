"""An owner's computer: systemd, netplan, sshd, Docker, and a user with a sudo password."""

import json
import os
import signal
from pathlib import Path

from . import sandbox
from .machine import PASSWORD, USER, Machine
from .network import HALVES, MANAGEMENT
from .process import wait_until
from .router import LAN, REGISTRY, ROUTER

BUILD = Path(os.environ.get("BUILD") or sandbox.HERE.parents[2] / "build").resolve()
IMAGE = "python:test"
NETWORKD, NETWORK_MANAGER = "networkd", "NetworkManager"

# These would act on the host's kernel or disk, or wait for what never comes.
MASKED = """systemd-udevd systemd-binfmt proc-sys-fs-binfmt_misc.automount systemd-modules-load
    systemd-pstore console-getty systemd-networkd-wait-online NetworkManager-wait-online
    fstrim.timer e2scrub_all.timer e2scrub_reap apt-daily.timer apt-daily-upgrade.timer"""
DOCKER = {"exec-opts": ["native.cgroupdriver=cgroupfs"], "insecure-registries": [REGISTRY]}


def netplan(ethernets, **top):
    """The text of a netplan file."""

    def lines(mapping, indent):
        for key, value in mapping.items():
            if isinstance(value, dict):
                yield f"{indent}{key}:\n"
                yield from lines(value, indent + "  ")
            else:
                yield f"{indent}{key}: {json.dumps(value)}\n".replace('"', "")

    return "".join(lines({"network": {"version": 2, **top, "ethernets": ethernets}}, ""))


class Node(Machine):
    def __init__(self, name, number, router, manager, docker_group, ports=True):
        super().__init__(name, router.network)
        self.number, self.manager, self._router = number, manager, router
        self._groups = "sudo,docker" if docker_group else "sudo"
        self.devices = (MANAGEMENT, *HALVES[0], *HALVES[1]) if ports else (MANAGEMENT,)
        self.address = f"{LAN}.{10 + number}"
        router.reserve(self, self.address)
        self._install_system()

    def _install_system(self):
        # Docker starts at its first use, which spares the tests that have no use for it.
        idle = "docker.service containerd docker-registry"
        idle += " NetworkManager" if self.manager == NETWORKD else ""
        self.root(f"""set -e
            echo {os.urandom(16).hex()} >/etc/machine-id
            echo nameserver {ROUTER} >/etc/resolv.conf
            ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
            useradd --create-home --shell /bin/bash --groups {self._groups} {USER}
            echo '{USER}:{PASSWORD}' | chpasswd --crypt-method SHA512
            systemctl --root=/ --quiet mask {" ".join(MASKED.split())}
            SYSTEMCTL_SKIP_SYSV=1 systemctl --root=/ --quiet disable {idle}""")
        self.write("/etc/docker/daemon.json", json.dumps(DOCKER))
        management = netplan({MANAGEMENT: {"dhcp4": True}}, renderer=self.manager)
        self.write("/etc/netplan/00-installer-config.yaml", management, 0o600)

    def reinstall(self):
        """Boots a fresh system, with a new host key and an empty home."""
        self.erase_disk()
        self.make_disk()
        self._install_system()
        self.boot()

    def install_braid(self, build=BUILD):
        """Puts a build's command and library where the .deb does."""
        self.write("/usr/bin/braid", Path(build, "braid"), 0o755)
        self.write("/usr/lib/braid/libnccl.so.2", Path(build, "libnccl.so.2"))
        self.root("ln -sf libnccl.so.2 /usr/lib/braid/libnccl.so")

    def wait_for_boot(self):
        def state():
            return self.root("systemctl is-system-running --wait", status=None).stdout.strip()

        wait_until(lambda: state() in ("running", "degraded"), f"{self.name} to boot")
        self._wait_for_lease()

    def _wait_for_lease(self):
        def leased():
            return f"{self.address}/24" in self.addresses()[MANAGEMENT]

        wait_until(leased, f"the lease of {self.name}")

    def boot(self):
        self.power_on()
        self.wait_for_boot()

    def shut_down(self):
        # systemd's signal for `poweroff`.
        os.kill(self.pid, signal.SIGRTMIN + 4)
        self._wait_until_off()
        self.power_cut()

    def reboot(self):
        self.shut_down()
        self.boot()

    def change_lease(self, address):
        """Has the router give the node another address, and the node take it."""
        self.address = address
        self._router.reserve(self, address)
        renew = "networkctl reconfigure" if self.manager == NETWORKD else "nmcli device connect"
        self.root(f"{renew} {MANAGEMENT}")
        self._wait_for_lease()

    def addresses(self):
        """Each device's IPv4 addresses, as in {"enP7s7": ["192.168.50.11/24"]}."""
        return {
            device["ifname"]: [
                f"{address['local']}/{address['prefixlen']}"
                for address in device["addr_info"]
                if address["family"] == "inet"
            ]
            for device in self.root("ip -json address").json()
        }

    def load_image(self, name=IMAGE):
        """Gives Docker a small Debian with python3, and has Docker start at every boot."""
        self.root("SYSTEMCTL_SKIP_SYSV=1 systemctl --quiet enable docker.service")
        with open(sandbox.system() / "image.tar", "rb") as files:
            self.start(["docker", "import", "-", name], "root", stdin=files).finish()

    def push_image(self, name=IMAGE):
        """Puts an image in the router's registry, and returns its name there, pinned by digest."""
        self._router.serve_registry()
        there = f"{REGISTRY}/{name}"
        self.root(f"docker tag {name} {there} && docker push {there}")
        return self.root(
            ["docker", "inspect", "-f", "{{index .RepoDigests 0}}", there]
        ).stdout.strip()
