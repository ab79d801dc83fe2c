//! Compatibility mode has no TCP handshake. Both ends work the same connection out from their
//! addresses and QP numbers, and hand that to their adapters.

use super::Hosts;
use crate::Path;
use core::net::{Ipv4Addr, SocketAddrV4};

/// The first of the 16 ports that hosts keep for this. It is their `reserve_ports_base`.
const RESERVED_PORTS: u16 = 30_608;

/// The QP numbers must fit the adapter's 20 bits.
pub(super) fn between(hosts: Hosts, qpn: u32, peer_qpn: u32) -> Path {
    // One end's QP number gives both ports. Alibaba's driver compares addresses and multiplies
    // ports in the byte order of the wire, so this must too.
    let rank = |ip: Ipv4Addr, qpn: u32| (u32::from_le_bytes(ip.octets()), !qpn);
    let ports = |qpn: u32| (qpn as u16, RESERVED_PORTS + (qpn >> 16) as u16);
    let (port, peer_port) = match rank(hosts.local, qpn) > rank(hosts.peer, peer_qpn) {
        true => ports(qpn),
        false => (ports(peer_qpn).1, ports(peer_qpn).0),
    };
    let first_byte = |port: u16| 4 * u32::from(port.swap_bytes());
    let local = SocketAddrV4::new(hosts.local, port);
    Path {
        send_next: first_byte(port),
        receive_next: first_byte(peer_port),
        ..Path::new(local, SocketAddrV4::new(hosts.peer, peer_port), peer_qpn)
    }
}

#[test]
fn the_greater_last_octet_or_else_the_smaller_qp_number_gives_the_ports() {
    let (high, low) = ([10, 0, 0, 20].into(), [10, 0, 1, 10].into());
    for ((local, qpn), (peer, peer_qpn), [port, peer_port, send, receive]) in [
        ((high, 5), (low, 9), [5, 30608, 5120, 147_932]),
        ((low, 9), (high, 0x12345), [30609, 9029, 148_956, 70796]),
        ((low, 5), (low, 9), [5, 30608, 5120, 147_932]),
    ] {
        let numbers = |it: Path| {
            let ports = [it.local, it.peer].map(|end| u32::from(end.port()));
            [ports[0], ports[1], it.send_next, it.receive_next]
        };
        let ours = between(Hosts { local, peer }, qpn, peer_qpn);
        assert_eq!(numbers(ours), [port, peer_port, send, receive]);
        let (local, peer) = (peer, local);
        let theirs = between(Hosts { local, peer }, peer_qpn, qpn);
        assert_eq!(numbers(theirs), [peer_port, port, receive, send]);
    }
}
