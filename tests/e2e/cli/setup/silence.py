"""The doctor tells apart the causes of a probe that gets no answer: a firewall, a twin that has
answered ARP, and neither."""

import json
import re

from lab import A0, A1, addresses, braid, doctor, export, firewall, lab, main, nodes, on, same

PAIR, RING, SWITCH = "pair --rate 100M", "ring:3 --rate 100M", "switch:3 --rate 100M"
GUIDE = "--twin-arp --addresses 24"


def places(finding):
    return {one["node"] for one in finding["places"]}


def follow(finding):
    """Does what the finding says, which must open no more than a device's few ports or ping."""
    node, commands, ports = re.fullmatch(
        r"on node(\d): (.*); and on every node set BRAID_PORTS=(.*)", finding["mend"]
    ).groups()
    for command in commands.split(" && "):
        assert re.search(r'iifname "\w+" .*(dport 29600-29699|icmp })', command), command
        on(node, command.removeprefix("sudo "))
    for one in nodes():
        export(one, BRAID_PORTS=ports)


def cross_arp(node, peer):
    """What Linux's default lets happen by chance."""
    twin = json.loads(on(peer, f"ip -j link show {A1}"))[0]["address"]
    on(node, f"ip neigh replace {addresses(peer)[A0][0].split('/')[0]} lladdr {twin} dev {A0}")


@lab(PAIR)
def a_firewall_against_others_or_the_node_itself():
    firewall(1, "iifname != lo tcp flags syn / syn,ack reject with tcp reset")
    (finding,) = doctor(f"firewall node1 {A0}", says="node0 cannot connect to it")["findings"]
    assert "ip saddr 192.168.0.10 " in finding["mend"] and '"lo"' not in finding["mend"], finding
    firewall(1, "iifname lo ip daddr 10.0.0.0/8 tcp flags syn / syn,ack drop")
    (finding,) = doctor("firewall node1", says="node1 cannot connect to itself")["findings"]
    same(re.findall(r'iifname "(\w+)"', finding["mend"]), ["lo"])
    firewall(1, "tcp dport != 41000-41100 tcp flags syn / syn,ack reject with tcp reset")
    for node in nodes():
        export(node, BRAID_PORTS="41000-41100")
    doctor()


@lab(RING)
def a_firewall_that_lets_in_only_replies_is_one_finding_whose_rules_mend_it():
    """As one that keeps state does, which not every kernel can."""
    calls = "icmp type echo-request", "meta l4proto udp", "tcp flags syn / syn,ack"
    firewall(1, "; add rule inet t c ".join(f"iifname != lo {call} drop" for call in calls))
    (finding,) = json.loads(braid("doctor --json", status=1).stdout)["findings"]
    same((finding["code"], places(finding)), ("no-ping", {"node1"}))
    follow(finding)
    doctor()


@lab(PAIR, SWITCH)
def a_firewall_that_drops_everything_is_one_finding():
    firewall(1, "drop")
    (finding,) = doctor(f"no-ping node1 {A0}", says="node1 has a firewall (nftables)")["findings"]
    same(places(finding), {"node1"})


@lab(PAIR)
def where_no_firewall_is_seen_none_is_named():
    """Node 1 has no way back for its pings on one half, nor for TCP on the management network."""
    on(1, f"ip rule add from {addresses(1)[A0][0].split('/')[0]} blackhole")
    report = doctor(f"no-ping node1 {A0}", says="no rule on node1 drops what comes in")
    on(1, "ip rule del blackhole; ip rule add to 192.168.0.10 ipproto tcp prohibit")
    later = doctor("no-connection node0", "no-connection node1")
    for finding in report["findings"] + later["findings"]:
        assert not re.search("firewall|iptables|nft", finding["seen"] + finding["mend"]), finding


@lab(f"{PAIR} {GUIDE} --no-ipv6", f"ring:3 --rdma {GUIDE} --no-ipv6")
def the_guides_network_is_healthy_whichever_half_has_answered_arp():
    if len(nodes()) == 2:
        cross_arp(0, 1)
        cross_arp(1, 0)
    report = doctor(advice=["arp node0"])
    same(len(report["measurements"]), 2 if len(nodes()) == 2 else 6)
    assert all(one["gbps"] and one["back_gbps"] for one in report["measurements"]), report
    same(report["checks"][-1]["outcome"], "ok")


@lab(f"{PAIR} --twin-arp")
def arp_settings_are_only_advice():
    doctor(advice=["arp node0"], flags="--passive")


@lab(PAIR)
def a_half_whose_twin_has_answered_arp_for_it_is_not_taken_for_a_firewall():
    cross_arp(0, 1)
    doctor(f"arp-crossed node1 {A0}", says=f"node1 {A1} has answered ARP for {A0}")


main()
