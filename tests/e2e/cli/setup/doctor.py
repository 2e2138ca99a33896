"""Each test plants a fault that owners meet, and expects its finding and no other. What a lab
cannot have is planted as files under a node's BRAID_ROOT, and looked at with no traffic."""

import json
import re
import shutil
from pathlib import Path

from lab import (
    A0,
    A1,
    B0,
    BUILD,
    HALVES,
    RSH,
    addresses,
    braid,
    doctor,
    export,
    firewall,
    lab,
    main,
    nodes,
    on,
    plant,
    reach,
    root,
    run,
    same,
    states,
)

PAIR, RING, SWITCH = "pair --rate 100M", "ring:3 --rate 100M", "switch:3 --rate 100M"


def passive(*expected, **more):
    return doctor(*expected, flags="--passive", **more)


def plant_pcie(speed=10000):
    for node in nodes():
        for name in HALVES:
            plant(node, f"/sys/class/net/{name}/speed", f"{speed}\n")
            for kind in "current", "max":
                plant(node, f"/sys/devices/{name}/{kind}_link_width", "4\n")
                plant(node, f"/sys/devices/{name}/{kind}_link_speed", "32.0 GT/s PCIe\n")
            slot = root(node) / f"sys/devices/000{2 * (name[2] == 'P')}:01:00.{name[-1]}"
            (root(node) / f"sys/devices/{name}").rename(slot)
            (root(node) / f"sys/class/net/{name}/device").symlink_to(slot)


def plant_rdma():
    """As a ConnectX lists its GIDs: link-local and then IPv4, each as v1 and v2."""
    for node in nodes():
        plant(node, "/dev/infiniband/uverbs0", "")
        for number, name in enumerate((A0, A1)):
            port = f"/sys/class/infiniband/mlx5_{number}/ports/1"
            plant(node, f"{port}/state", "4: ACTIVE\n")
            plant(node, f"/sys/class/infiniband/mlx5_{number}/fw_ver", "28.45.4028\n")
            for index in range(4):
                gid = "fe80::1" if index < 2 else "::ffff:" + addresses(node)[name][0].split("/")[0]
                plant(node, f"{port}/gids/{index}", f"{gid}\n")
                plant(
                    node,
                    f"{port}/gid_attrs/types/{index}",
                    "RoCE v2\n" if index % 2 else "IB/RoCE v1\n",
                )
                plant(node, f"{port}/gid_attrs/ndevs/{index}", f"{name}\n")
    same([one["outcome"] for one in passive()["checks"] if one["check"] == "RDMA"], ["ok"])


@lab("ring:4 --rate 100M --decoys=wifi,docker", "pair --rate 100M --no-management")
def a_healthy_cluster_has_no_finding_and_is_not_changed():
    before = states()
    report = doctor()
    same(states(), before)
    assert report["measurements"] and all(
        one["gbps"] and one["back_gbps"] and one["round_trip_us"] for one in report["measurements"]
    )
    same(report["checks"][-1]["outcome"], "ok")


@lab("pair")
def with_no_fabric_at_all_the_rest_runs_over_tcp():
    for node in nodes():
        on(
            node,
            f"sleep 200 >/dev/null 2>&1 & echo $! >{root(node)}/pid; "
            + "; ".join(f"ip link del {name}" for name in HALVES),
        )
    RSH.write_text(
        f"#!/bin/sh\nexport BRAID_ROOT={root(0).parent}/$1\n"
        'exec nsenter -n -u -t "$(cat $BRAID_ROOT/pid)" sh -c "$2"\n'
    )
    done = run(
        ["braid", "doctor", "--hosts", "node0,node1", "--rsh", RSH], says="No fault was found"
    )
    assert re.search(r"skipped +links", done.stdout) and re.search(
        r"ok +collective", done.stdout
    ), done.stdout


@lab(PAIR)
def the_doctor_and_a_job_agree_on_which_devices_are_for_data():
    """The management port is as fast as the halves, and here the default route is on a half. So
    only the halves' port names tell the two kinds apart."""
    for node in nodes():
        on(node, "ip link set enP7s7 down; ip link set enP7s7 name lan0 up")
        on(node, f"ip route replace default dev {A1}")
    report = json.loads(braid("doctor --passive --json", status=1).stdout)
    judged = {half["name"] for half in report["map"]["nodes"][0]["halves"] if half["carrier"]}
    job = "-e NCCL_DEBUG=INFO -- braid bench all_reduce -b 4K -e 4K --iters 1 -w 0"
    done = run(["braid", "run", *reach(), *job.split()])
    (paths,) = re.findall(r"reaches rank 1 .* over (.*)", done.stdout + done.stderr)
    same((judged, set(re.findall(r"(\w+) to \w+", paths))), ({A0, A1}, {A0, A1}))


@lab(PAIR)
def a_reply_with_a_missing_or_mistyped_field_names_the_node_and_the_field():
    """A frame states its size, so each edit keeps the reply's length."""
    plain = RSH.rename(RSH.with_name("plain"))
    for edit, complaint in (
        ('s/"mtu":/"mtx":/', "devices[0].mtu is missing"),
        ('s/"removes_ipc":false/"removes_ipc":12345/', "removes_ipc is not true or false"),
    ):
        RSH.write_text(
            f'#!/bin/sh\n[ "$1" = node0 ] && exec {plain} "$@"\n{plain} "$@" | sed -u \'{edit}\'\n'
        )
        RSH.chmod(0o755)
        passive("unreachable node1", says=complaint)


@lab(RING)
def an_unreachable_node_is_named_and_the_others_are_examined():
    report = doctor("unreachable node9", hosts="node0,node1,node9")
    same((len(report["measurements"]), report["checks"][-1]["outcome"]), (2, "ok"))


@lab(RING)
def a_pulled_cable_is_one_finding():
    run(["braid", "lab", "cut", "1.0"])
    same(len(doctor(f"no-carrier node1 {A0}")["findings"][0]["places"]), 4)


@lab(PAIR)
def a_silent_cable_or_half():
    run(["braid", "lab", "cut", "--silent", "0.0"])
    doctor(f"silent-link node0 {A0}")
    run(["braid", "lab", "mend", "0.0"])
    run(["braid", "lab", "cut", "--silent", "1.0.1"])
    doctor(f"silent-link node1 {A1}")


@lab(PAIR)
def a_port_that_is_switched_off():
    on(1, f"ip link set {A1} down")
    doctor(f"port-down node1 {A1}")


@lab("0.0-1.0,2.0-3.0 --rate 100M --addresses none")
def two_islands_with_no_addresses():
    doctor("not-joined node2", advice=[f"no-address node0 {A0}"])


@lab(PAIR)
def a_second_half_with_no_address():
    on(1, f"ip -4 address flush dev {A1}")
    doctor(f"half-unused node1 {A1}")


@lab(RING)
def cables_crossed_against_the_plan():
    own = addresses(1)
    for a, b in zip(HALVES, HALVES[2:] + HALVES[:2], strict=True):
        on(1, f"ip -4 address flush dev {a}; ip address add {own[b][0]} dev {a}")
    doctor(
        f"crossed-cables node0 {A0}",
        says="node0 port 0 is cabled to node1 port 1, but its addresses are for node1 port 0",
    )
    braid("up --yes")
    passive()


@lab(PAIR)
def addresses_that_cannot_meet():
    on(1, f"ip -4 address flush dev {A0}; ip address add 10.77.0.2/30 dev {A0}")
    doctor(f"subnets-differ node0 {A0}")
    on(1, f"ip -4 address flush dev {A0}; ip address add 10.100.0.1/30 dev {A0}")
    doctor(f"duplicate-address node0 {A0}")


@lab(f"{PAIR} --addresses link-local")
def one_subnet_on_several_halves():
    doctor(f"shared-subnet node0 {A0}")


@lab(PAIR)
def routes_that_lead_astray():
    on(1, f"ip route add default dev {A0} metric 900")
    passive(f"default-route node1 {A0}")
    on(
        1,
        f"ip route del default dev {A0}; ip link add bond0 up type bridge; "
        f"ip link set {B0} master bond0",
    )
    on(1, "ip address add 10.101.0.9/24 dev bond0")
    doctor(f"overlapping-route node1 {A1}", says="sudo ip route del 10.101.0.0/24 dev bond0")


@lab(PAIR)
def a_half_in_a_bridge():
    on(1, f"ip -4 address flush dev {A1}; ip link add br0 type bridge; ip link set {A1} master br0")
    doctor(f"enslaved node1 {A1}", says="it is part of br0")
    before = states()
    braid("up --yes", says="out of br0")
    braid("down --yes")
    same(states(), before)


@lab(f"{PAIR} --mtu 1500")
def a_small_mtu_is_only_advice():
    passive(advice=["small-mtu node0"], says="braid up --mtu 9000")


@lab(f"{PAIR} --mtu 1.0=1500")
def unequal_mtus():
    doctor(f"mtu-differs node1 {A0}", says="ping -c 3 -M do")


@lab(PAIR)
def an_mtu_that_firmware_reset_after_up():
    braid("up --yes --mtu 8000")
    for node in nodes():
        on(node, f"ip link set {A0} mtu 7000; ip link set {A1} mtu 7000")
    passive(f"changed-since-up node0 {A0}")
    braid("up --yes")
    passive()


@lab(SWITCH)
def a_switch_port_with_a_small_mtu():
    firewall(1, "meta length gt 1500 drop")
    finding = doctor(f"path-mtu node1 {A0}", says="packets of 1500 bytes pass")["findings"][0]
    same({place["node"] for place in finding["places"]}, {"node1"})
    assert finding["at_switch"]


@lab("pair --rate 200M --rate 1.0.1=20M")
def a_half_far_slower_than_its_twin():
    doctor(f"slow-half node0 {A1}")


@lab(PAIR)
def both_halves_slow_with_all_lights_green():
    plant_pcie(200000)
    doctor(f"slow-link node0 {A0}", says="with the cable in: sudo reboot")


@lab(SWITCH)
def losses_and_mixed_speeds_behind_a_switch():
    counter = plant(2, f"/sys/class/net/{A0}/statistics/rx_missed_errors", "")
    counter.unlink()
    counter.symlink_to(f"/sys/class/net/{A0}/statistics/rx_bytes")
    assert "flow control" in doctor(f"packet-loss node2 {A0}")["findings"][0]["at_switch"]
    for name in A0, A1:
        plant(1, f"/sys/class/net/{name}/speed", "1000\n")
    passive(f"link-speed node1 {A0}")


@lab(PAIR)
def pcie_width_errors_and_heat():
    plant_pcie()
    passive()
    device = f"/sys/class/net/{A1}/device"
    plant(1, f"{device}/current_link_width", "2\n")
    passive(f"pcie-link node1 {A1}", says="x2")
    plant(1, f"{device}/current_link_width", "4\n")
    plant(1, f"{device}/aer_dev_nonfatal", "Undefined 0\nTOTAL_ERR_NONFATAL 3\n")
    plant(0, f"{device}/hwmon/hwmon2/temp1_input", "104000\n")
    passive(f"pcie-errors node1 {A1}", f"nic-hot node0 {A1}")


@lab(PAIR)
def gids_that_move_or_are_missing():
    plant_rdma()
    export(1, NCCL_IB_GID_INDEX=3)
    passive()
    for stale in 1, 2, "":
        export(1, NCCL_IB_GID_INDEX=stale)
        passive(advice=[f"stale-gid-index node1 {A0}"])
    export(1, NCCL_IB_GID_INDEX=3)
    plant(0, "/sys/class/infiniband/mlx5_1/ports/1/gids/3", "::\n")
    passive(f"no-gid node0 {A1}")


@lab(PAIR)
def a_host_that_lacks_what_rdma_needs():
    plant_rdma()
    (root(1) / "dev/infiniband/uverbs0").unlink()
    passive("no-verbs node1", says="sudo modprobe ib_uverbs")
    plant(1, "/dev/infiniband/uverbs0", "")
    export(1, LD_LIBRARY_PATH=plant(1, "/lib/libibverbs.so.1", "").parent)
    passive("no-verbs node1", says="sudo apt install libibverbs1")
    shutil.rmtree(root(1) / "sys/class/infiniband")
    passive(f"no-rdma-device node1 {A0}", says="sudo modprobe mlx5_ib")


@lab(PAIR)
def an_rdma_device_that_is_listed_and_cannot_be_opened():
    """`make test-doctor-verbs` has one that opens, and whose packets are dropped."""
    plant_rdma()
    doctor(f"rdma-fails node0 {A0}", says="ibv_devinfo -v -d mlx5_0")


@lab(PAIR)
def an_rdma_device_that_serves_no_half_leaves_the_halves_to_tcp():
    """Such as an InfiniBand card with no cable."""
    for node in nodes():
        plant(node, "/dev/infiniband/uverbs0", "")
        plant(node, "/sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n")
        plant(node, "/sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand\n")
    same([one["wire"] for one in doctor()["measurements"]], ["tcp", "tcp"])


@lab(PAIR)
def a_node_of_another_architecture_must_speak_this_protocol():
    """Its build can only be compared by version, and the first release names no protocol."""
    plain = RSH.rename(RSH.with_name("plain"))

    def disguise(edit):
        edit += r"; s/^\(braid-login [0-9]*\) [^ ]*/\1 riscv64/"
        RSH.write_text(
            f'#!/bin/sh\n[ "$1" = node0 ] && exec {plain} "$@"\n{plain} "$@" | sed -u \'{edit}\'\n'
        )
        RSH.chmod(0o755)

    disguise(r'/^{"build"/s/-[0-9a-f]\{16\}"/-0123456789abcdef"/')
    passive()
    disguise('/^{"build"/s/,"protocol":[0-9]*//')
    passive("unreachable node1", says="and is riscv64 where this machine is")


@lab(PAIR)
def a_container_that_lacks_what_rdma_needs():
    plant_rdma()
    plant(1, "/proc/self/status", "CapEff:\t00000000a80425fb\n")
    plant(1, "/profile", "ulimit -l 64\n")
    passive("memlock node1")
    plant(1, "/.dockerenv", "")
    (root(1) / "dev/infiniband/uverbs0").unlink()
    export(1, LD_LIBRARY_PATH=plant(1, "/lib/libibverbs.so.1", "").parent)
    finding = passive("container node1", says="--device /dev/infiniband --ulimit memlock=-1")[
        "findings"
    ][0]
    assert all(word in finding["seen"] for word in ("/dev/infiniband", "libibverbs", "64 KiB")), (
        finding
    )


@lab(PAIR)
def a_container_without_the_hosts_network_or_a_node_without_its_nic():
    RSH.write_text(
        f'#!/bin/sh\n[ "$1" = node0 ] && exec sh -c "$2"\n'
        f'BRAID_ROOT={root(1)} exec unshare -n sh -c "$2"\n'
    )
    passive("no-nic node1")
    plant(1, "/.dockerenv", "")
    passive("container node1", says="--network host")


@lab(PAIR)
def memory_that_cannot_be_registered_or_is_nearly_gone():
    plant_rdma()
    plant(
        1,
        "/proc/meminfo",
        "MemTotal: 128000000 kB\nMemAvailable: 90000000 kB\nCmaTotal: 0 kB\nCmaFree: 4096 kB\n",
    )
    plant(0, "/proc/meminfo", "MemTotal: 128000000 kB\nMemAvailable: 900000 kB\n")
    passive("cma node1", advice=["low-memory node0"], says="kho=off")


@lab(f"{PAIR} --decoys=wifi")
def interface_settings_that_differ_or_name_wifi():
    plant(0, "/etc/nccl.conf", f"NCCL_SOCKET_IFNAME={A0}\n")
    export(1, NCCL_SOCKET_IFNAME="enP7s7")
    passive(advice=["settings-differ node1"])
    export(1, NCCL_SOCKET_IFNAME="wlP9s9")
    passive("interface-setting node1", says="only Wi-Fi")
    export(1, NCCL_SOCKET_IFNAME=B0)
    passive("interface-setting node1", says="no device with a link")


@lab(RING)
def different_libraries_drivers_and_images():
    def install(node, layer, driver):
        image = {
            "RepoTags": ["vllm:latest"],
            "RootFS": {"Layers": [layer]},
            "Config": {"Env": ["CUDA_VERSION=13"]},
        }
        plant(
            node,
            "/bin/docker",
            f"#!/bin/sh\n[ $2 = ls ] && echo 1 || echo '{json.dumps([image])}'\n",
            0o755,
        )
        plant(
            node,
            "/proc/driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  {driver}  Release\n",
        )

    for node in nodes():
        install(node, "sha256:a", "580.95.05")
    passive()
    install(0, "sha256:b", "580.95.05")
    install(2, "sha256:a", "580.82.09")
    plant(1, "/bin/braid", """#!/bin/sh\necho '{"build": "0.0.9-0123456789abcdef"}'\n""", 0o755)
    passive("image-differs node0", "library-differs node1", "driver-differs node2", says="0.0.9")


@lab(PAIR)
def different_systems_and_firmware_are_advice_and_up_warns_of_them():
    plant_rdma()
    for node, release in enumerate(("24.04.3", "24.04.2")):
        plant(node, "/etc/os-release", f'PRETTY_NAME="Ubuntu {release}"\n')
    passive(advice=["system-differs node1"], says="Ubuntu 24.04.2 on node1")
    braid("up --dry-run", says="the system differs: node0 has Ubuntu 24.04.3")
    plant(1, "/etc/os-release", 'PRETTY_NAME="Ubuntu 24.04.3"\n')
    plant(1, "/sys/class/infiniband/mlx5_0/fw_ver", "28.43.1014\n")
    passive(advice=["firmware-differs node1"], says="28.43.1014 on node1")
    braid("up --dry-run", says="the NIC's firmware differs")


@lab(PAIR)
def logind_removing_shared_memory():
    plant(1, "/proc/self/status", "Uid:\t1000\t1000\t1000\t1000\n")
    plant(1, "/run/systemd/users/0", "")
    passive(advice=["remove-ipc node1"])
    plant(1, "/etc/systemd/logind.conf", "[Login]\nRemoveIPC=no\n")
    passive()


@lab(PAIR)
def a_gpu_that_holds_the_others_back():
    for node in nodes():
        plant(node, "/dev/kmsg", "6,1,2,-;nothing\n")
        export(node, LD_LIBRARY_PATH=BUILD / "tests/e2e/cli/setup", GPU_CLOCK=208, GPU_REASONS=1)
    passive(says="2 found")
    export(1, GPU_BUSY=96, GPU_CLOCK=611, GPU_REASONS=4)
    passive("gpu-low-power node1")
    export(1, GPU_REASONS=0x40)
    # This GPU reports no temperature, so none is given.
    passive("gpu-throttled node1", says="611 of 3000 MHz by its heat, and every")
    export(1, GPU_BUSY=0, GPU_REASONS=0, GPU_REPLAYS=5000)
    plant(
        0,
        "/dev/kmsg",
        "4,1,2,-;NVRM: Xid (PCI:000f:01:00): 119, Timeout\n"
        "4,2,3,-;NVRM: Xid (PCI:000f:01:00): 31, pid=7\n",
    )
    passive("gpu-replays node1", "gpu-xid node0", advice=["gpu-xid node0"], says="Xid 119")
    plant(0, "/dev/kmsg", "")
    export(1, GPU_ERROR=18)
    passive("gpu-driver node1")


@lab(PAIR)
def a_collective_that_fails_is_a_fault():
    for node in nodes():
        export(node, NCCL_NET="IB")
    done = run(["braid", "doctor", "--json", *reach()], 1)
    same([one["code"] for one in json.loads(done.stdout)["findings"]], ["collective"])


@lab("pair")
def every_finding_has_a_test_and_is_on_the_troubleshooting_page():
    top = Path(__file__).parents[4]
    source = "".join(path.read_text() for path in (top / "cli/cmd/doctor").glob("*.c"))
    codes = set(
        re.findall(
            r"(?:FIND\([\w>-]+,|\(struct finding\)\{|(?:alone|opening) \?"
            r'|"(?:slow-half|firewall)" :)\s*"([a-z-]+)"',
            source,
        )
    )
    page = (top / "docs/troubleshooting.md").read_text()
    assert len(codes) > 40
    same([code for code in codes if f"`{code}`" not in page], [])
    planted = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    same([code for code in codes if not re.search(f'"{code}( node|"\\])', planted)], [])


main()
