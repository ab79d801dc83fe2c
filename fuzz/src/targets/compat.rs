//! All that a peer can send the connection manager in compatibility mode.
//!
//! The script and its rules are those of the `roce` target, but the messages go in frames on the
//! network card. The bytes after a message damage its frame. Each frame that the manager sends
//! must be as the peer would have made it.

use std::net::Ipv4Addr;

use erdma::smoltcp::phy::{Device, RxToken, TxToken};
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::Ipv4Packet;
use erdma_model::{Fabric, Port};

use super::roce::{self, ADDRESS, MESSAGE, NAMES, Node, PEER_ADDRESS, Peer, SEND, UNPADDED};
use crate::input::{Input, chunk};

const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const ARP: [u8; 2] = [8, 6];
// Offsets in a frame.
const IP: usize = 14;
const ADDRESSES: std::ops::Range<usize> = IP + 12..IP + 20;
const MAD: usize = IP + 48;
const ICRC: usize = MAD + MESSAGE;
/// The IP and UDP headers, the BTH and the DETH, with no addresses and no checksum.
const HEADERS: [u32; 12] = [
    0x4500_0134,
    0x4000,
    0x4011_0000,
    0,
    0,
    0xc000_12b7,
    0x0120_0000,
    0x6400_ffff,
    1,
    0,
    0x8001_0000,
    1,
];

struct CardPeer {
    card: Port,
    host_mac: [u8; 6],
    last_name: [u8; 4],
}

/// Puts in the addresses, and makes the checksum and the ICRC right.
fn seal(frame: &mut [u8], addresses: [Ipv4Addr; 2]) {
    frame[ADDRESSES].copy_from_slice(addresses.map(|it| it.octets()).as_flattened());
    Ipv4Packet::new_unchecked(&mut frame[IP..]).fill_checksum();
    let mut covered = [&[0xff; 8], &frame[IP..ICRC]].concat();
    for at in [1, 8, 10, 11, 26, 27, 32] {
        covered[8 + at] = 0xff;
    }
    frame[ICRC..].copy_from_slice(&crc32fast::hash(&covered).to_le_bytes());
}

fn wrap([from, to]: [[u8; 6]; 2], addresses: [Ipv4Addr; 2], message: &[u8]) -> Vec<u8> {
    let headers = HEADERS.map(u32::to_be_bytes);
    let mut frame = [
        &to[..],
        &from,
        &[8, 0],
        headers.as_flattened(),
        message,
        &[0; 4],
    ]
    .concat();
    seal(&mut frame, addresses);
    frame
}

impl CardPeer {
    fn transmit(&mut self, frame: &[u8]) {
        let room = self
            .card
            .transmit(Instant::ZERO)
            .expect("it always has room");
        room.consume(frame.len(), |room| room.copy_from_slice(frame));
    }
}

impl Peer for CardPeer {
    const IS_ROCE: bool = false;

    fn new(fabric: &Fabric, host: &Node) -> erdma::Result<Self> {
        Ok(Self {
            card: fabric.port(PEER_MAC),
            host_mac: host.device.info().mac,
            last_name: [0; 4],
        })
    }

    fn send(&mut self, mut message: Vec<u8>) -> erdma::Result<Vec<u8>> {
        let damage = message.split_off(MESSAGE.min(message.len()));
        message.resize(MESSAGE, 0);
        let addresses = [PEER_ADDRESS, ADDRESS];
        let mut frame = wrap([PEER_MAC, self.host_mac], addresses, &message);
        let mut damage = Input(&damage);
        let (is_hidden, growth) = (damage.byte() & 1 != 0, damage.value::<i16>());
        while let Some(flipped) = damage.step() {
            let at = usize::from(damage.value::<u16>()) % frame.len();
            frame[at] ^= flipped;
        }
        if is_hidden {
            seal(&mut frame, addresses);
            message = frame[MAD..ICRC].into();
        }
        frame.resize(frame.len().saturating_add_signed((growth % 512).into()), 0);
        self.transmit(&frame);
        Ok(message)
    }

    fn step(&mut self) -> erdma::Result<()> {
        while let Some((frame, _)) = self.card.receive(Instant::ZERO) {
            let frame = frame.consume(<[u8]>::to_vec);
            let (macs, addresses) = ([self.host_mac, PEER_MAC], [ADDRESS, PEER_ADDRESS]);
            if frame[12..IP] == ARP {
                let [ip, peer_ip] = addresses.map(|it| it.octets());
                let header = [macs.as_flattened(), &ARP, &[0, 1, 8, 0, 6, 4, 0, 2]].concat();
                self.transmit(&[&header[..], &PEER_MAC, &peer_ip, &macs[0], &ip].concat());
            // The interface answers a damaged frame with ICMP or a reset.
            } else if frame[IP + 9] == 17 {
                assert_eq!(frame, wrap(macs, addresses, &frame[MAD..ICRC]));
                self.last_name.copy_from_slice(&frame[MAD + NAMES..][..4]);
            }
        }
        Ok(())
    }

    fn last_name(&self) -> [u8; 4] {
        self.last_name
    }
}

pub fn run(bytes: &[u8]) -> bool {
    roce::play::<CardPeer>(bytes)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = roce::seeds();
    // The first seed starts with a request. These send it with another time to live, with another
    // Q_Key, and with its private data damaged, before the seed's own.
    let request = Input(&seeds[0][1..]).chunk().to_vec();
    for damage in [
        [1, 0, 0, 1, 22, 0],
        [1, 0, 0, 1, 54, 0],
        [0, 0, 0, 1, 44, 1],
    ] {
        let damaged = chunk(&[&request[..], &damage].concat());
        seeds.push([&[SEND | UNPADDED], &damaged[..], &seeds[0]].concat());
    }
    seeds
}
