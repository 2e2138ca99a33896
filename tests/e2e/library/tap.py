"""Listens to a device of a lab's node, for sealed.py. It says `ready` once it does.

tap.py DEVICE count TEXT    at the end of stdin, prints the bytes seen and how often TEXT was
tap.py DEVICE alter         gives this node a changed copy of a large TCP segment in place of the
                            next one, until the node closes that connection
"""

import select
import socket
import struct
import sys

ALL_PROTOCOLS, IPV4, LINK_HEADER = 3, b"\x08\x00", 14
FIN_OR_RESET, LARGE = 5, 1000


def packets(tap):
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        yield tap.recvfrom(1 << 17)


def count(tap, text):
    size = found = 0
    for packet, _ in packets(tap):
        size += len(packet)
        found += packet.count(text.encode())
    print(size, found)


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF
    return struct.pack("!H", 0xFFFF - total)


def successor(ip, tcp, payload):
    (sequence,) = struct.unpack_from("!I", tcp, 4)
    segment = bytearray(tcp + bytes(byte ^ 1 for byte in payload[-64:]))
    struct.pack_into("!I", segment, 4, (sequence + len(payload)) % (1 << 32))
    segment[16:18] = b"\0\0"
    segment[16:18] = checksum(ip[12:20] + struct.pack("!HH", 6, len(segment)) + segment)
    return ip + segment


def alter(tap):
    raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    altered = None
    for packet, (_, _, direction, _, _) in packets(tap):
        ip, rest = packet[LINK_HEADER:][:20], packet[LINK_HEADER + 20 :]
        if packet[12:LINK_HEADER] != IPV4 or ip[9] != socket.IPPROTO_TCP:
            continue
        tcp, payload = rest[: rest[12] // 16 * 4], rest[rest[12] // 16 * 4 :]
        if direction == socket.PACKET_OUTGOING:
            if tcp[2:4] + tcp[:2] == altered and tcp[13] & FIN_OR_RESET:
                print("closed")
                return
        elif len(payload) >= LARGE and altered in (None, tcp[:4]):
            altered = tcp[:4]
            raw.sendto(successor(ip, tcp, payload), (socket.inet_ntoa(ip[16:20]), 0))


def main(device, action, *words):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    tap.bind((device, ALL_PROTOCOLS))
    print("ready", flush=True)
    {"count": count, "alter": alter}[action](tap, *words)


if __name__ == "__main__":
    main(*sys.argv[1:])
