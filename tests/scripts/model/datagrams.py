"""Trades datagrams between two general services QPs, through Linux's user MAD device.

rdma-core has no address handles for erdma, so only the kernel's own UD QP can send any.
"""

import fcntl
import os
import socket
import struct
import sys

REGISTER_AGENT, ENABLE_PKEY = 0xC01C1B01, 0x1B03
VENDOR_CLASS, SEND, GSI_QKEY = 0x0A, 3, 0x8001_0000
HEADER = struct.Struct(">20xII4xBBBx16s12x")
PREAMBLE, SIZE, COUNT = bytes([1, VENDOR_CLASS, 1, SEND]) + bytes(20), 256, 50


def gid(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6, f"::ffff:{address}")


def own_gid_index() -> int:
    (device,) = os.listdir("/sys/class/infiniband")
    for index in range(16):
        with open(f"/sys/class/infiniband/{device}/ports/1/gids/{index}") as entry:
            if entry.read().startswith("0000:" * 5 + "ffff"):
                return index
    raise LookupError("the adapter has no IPv4 GID")


def main(role: str, peer: str) -> None:
    device = os.open("/dev/infiniband/umad0", os.O_RDWR)
    fcntl.ioctl(device, ENABLE_PKEY)
    fcntl.ioctl(device, REGISTER_AGENT, struct.pack("<IQQBBB5x", 0, 1 << SEND, 0, 1, VENDOR_CLASS, 1))
    header = HEADER.pack(1, GSI_QKEY, 1, own_gid_index(), 64, gid(peer))

    def receive() -> bytes:
        packet = os.read(device, HEADER.size + SIZE)
        qp_number, *_, sender = HEADER.unpack_from(packet)
        assert (qp_number, sender) == (1, gid(peer)), packet[: HEADER.size].hex()
        return packet[HEADER.size + len(PREAMBLE) :]

    print("listening", flush=True)
    for _ in range(COUNT):
        data = receive()[::-1] if role == "answer" else os.urandom(SIZE - len(PREAMBLE))
        os.write(device, header + PREAMBLE + data)
        assert role == "answer" or receive() == data[::-1]
    print(f"{COUNT} datagrams crossed")


main(*sys.argv[1:])
