"""An NTP server whose clock stands at the start of 2040, and a syslog server that prints."""

import select
import socket
import struct

SECONDS_TO_2040: int = 4_417_977_600 % 2**32


def listen(port: int) -> socket.socket:
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("192.0.2.1", port))
    return server


ntp, syslog = listen(123), listen(5514)
while True:
    for ready in select.select([ntp, syslog], [], [])[0]:
        data, peer = ready.recvfrom(2048)
        if ready is syslog:
            print(data.decode(), flush=True)
        else:
            now = struct.pack(">II", SECONDS_TO_2040, 0)
            ntp.sendto(bytes([0x24, 1]) + bytes(22) + data[40:48] + now + now, peer)
