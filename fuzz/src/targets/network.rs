//! All that the network sends the connection manager: raw frames, TCP segments and MPA frames.
//!
//! The input plays four peers, and the manager's caller. A request or a reply must be reported
//! only if the peer sent a well-formed frame with that data. The limits must hold throughout, and
//! once the caller has let go, nothing may remain.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use erdma::cm::{ConnectionId, Endpoint, Event, MAX_PRIVATE_DATA, Manager, Options};
use erdma::smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities};
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::{EthernetFrame, EthernetProtocol, Ipv4Packet, TcpPacket};
use erdma::{Cq, Qp};
use erdma_model::{Fabric, Function, Rule};

use crate::input::{Input, chunk};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
const PEER_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PORT: u16 = 4420;
const FIRST_PEER_PORT: u16 = 1000;
const MAX_CONNECTIONS: usize = 3;
const MAX_QPS: usize = 6;
const MPA_HEADER: usize = 28;

// The low four bits of a step say what happens, and the next two to which peer.
const OPEN: u8 = 0;
const DATA: u8 = 1;
const FINISH: u8 = 2;
const ODD_SEGMENT: u8 = 3;
const RAW_FRAME: u8 = 4;
const ACCEPT: u8 = 5;
const REJECT: u8 = 6;
const DISCONNECT: u8 = 7;
const DIAL: u8 = 8;
const ANSWER_DIAL: u8 = 9;
const WAIT: u8 = 10;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// A card that checks no checksums, which a fuzzer could not guess.
#[derive(Default)]
struct Card {
    arriving: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

struct Arrival(Vec<u8>);
struct Departure<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Card {
    type RxToken<'a> = Arrival;
    type TxToken<'a> = Departure<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arrival, Departure<'_>)> {
        Some((
            Arrival(self.arriving.pop_front()?),
            Departure(&mut self.sent),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<Departure<'_>> {
        Some(Departure(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl phy::RxToken for Arrival {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Departure<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        assert!(self.0.len() < 10_000, "one poll sends without end");
        fill(self.0.push_mut(vec![0; length]))
    }
}

/// One TCP end, which takes its sequence numbers from the last segment that it was sent.
#[derive(Clone, Default)]
struct Peer {
    port: u16,
    remote_port: u16,
    sequence: u32,
    acknowledged: u32,
    stream: Vec<u8>,
}

impl Peer {
    fn segment(&self, flags: u8, window: u16, payload: &[u8]) -> Vec<u8> {
        let parts: [&[u8]; _] = [
            &MAC,
            &PEER_MAC,
            &[8, 0, 0x45, 0],
            &(40 + payload.len() as u16).to_be_bytes(),
            &[0, 0, 0, 0, 64, 6, 0, 0],
            &PEER_ADDRESS.octets(),
            &ADDRESS.octets(),
            &self.port.to_be_bytes(),
            &self.remote_port.to_be_bytes(),
            &self.sequence.to_be_bytes(),
            &self.acknowledged.to_be_bytes(),
            &[0x50, flags],
            &window.to_be_bytes(),
            &[0; 4],
            payload,
        ];
        parts.concat()
    }

    fn hear(&mut self, frame: &[u8]) {
        let frame = EthernetFrame::new_checked(frame).expect("we send whole frames");
        if frame.ethertype() == EthernetProtocol::Ipv4
            && let Ok(packet) = Ipv4Packet::new_checked(frame.payload())
            && let Ok(tcp) = TcpPacket::new_checked(packet.payload())
            && tcp.dst_port() == self.port
        {
            self.remote_port = tcp.src_port();
            self.sequence = tcp.ack_number().0 as u32;
            self.acknowledged = (tcp.seq_number().0 as u32).wrapping_add(tcp.segment_len() as u32);
        }
    }

    fn assert_sent(&self, key: &[u8], data: &[u8]) {
        let frame = &self.stream[self.stream.len() - data.len() - MPA_HEADER..];
        assert!(frame.starts_with(key) && frame.ends_with(data));
        assert_eq!((frame[16] & 0xc0, frame[17]), (0, 129));
        assert_eq!(frame[18..20], (data.len() as u16).to_be_bytes());
    }
}

fn arp_request() -> Vec<u8> {
    let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    let (from, to) = (PEER_ADDRESS.octets(), ADDRESS.octets());
    [&MAC[..], &PEER_MAC, &header, &PEER_MAC, &from, &[0; 6], &to].concat()
}

struct Scene {
    host: Endpoint<Function, Card>,
    peers: [Peer; 4],
    queues: Vec<(Qp<Function>, Cq<Function>)>,
    known: Vec<ConnectionId>,
    /// Whether every segment so far came in order, so that `Peer::stream` is what TCP delivered.
    orderly: bool,
    accepted: bool,
}

impl Scene {
    fn act(&mut self, step: u8, input: &mut Input) {
        let number = usize::from(step >> 4 & 3);
        let peer = &mut self.peers[number];
        let id = self.known.iter().rev().nth(number).copied();
        let (arriving, manager) = (&mut self.host.card.arriving, &mut self.host.manager);
        match (step & 15, id) {
            (OPEN, _) => {
                peer.remote_port = PORT;
                arriving.push_back(peer.segment(SYN, 1000, &[]));
            }
            (ANSWER_DIAL, _) => arriving.push_back(peer.segment(SYN | ACK, 1000, &[])),
            (FINISH, _) => arriving.push_back(peer.segment(FIN | ACK, 1000, &[])),
            (DATA, _) => {
                let payload = input.chunk();
                peer.stream.extend(payload);
                arriving.push_back(peer.segment(ACK, 1000, payload));
            }
            (ODD_SEGMENT, _) => {
                self.orderly = false;
                peer.sequence = peer.sequence.wrapping_add(input.value());
                peer.acknowledged = peer.acknowledged.wrapping_add(input.value());
                arriving.push_back(peer.segment(input.byte(), input.value(), input.chunk()));
            }
            (RAW_FRAME, _) => {
                self.orderly = false;
                arriving.push_back(input.chunk().to_vec());
            }
            (REJECT, Some(id)) => _ = manager.reject(id, b"no"),
            (DISCONNECT, Some(id)) => manager.disconnect(id),
            (ACCEPT, Some(_)) | (DIAL, _) if self.queues.len() < MAX_QPS => {
                let to = SocketAddrV4::new(PEER_ADDRESS, peer.port);
                let queues = self.host.create_queues(1).expect("there is room");
                let (qp, manager) = (queues.0.handle(), &mut self.host.manager);
                match id.filter(|_| step & 15 == ACCEPT) {
                    Some(id) => _ = manager.accept(id, qp, b"yes"),
                    None => {
                        // A peer with two connections has two streams.
                        self.orderly &= self.known.is_empty() && manager.connections() == 0;
                        self.known.extend(manager.connect(qp, to, b"may I"));
                    }
                }
                self.queues.push(queues);
            }
            (WAIT, _) => self.wait(Duration::from_millis(50) * u32::from(input.byte())),
            _ => {}
        }
        self.settle(number);
    }

    fn wait(&self, time: Duration) {
        self.host.device.machine().fabric().advance(time);
    }

    fn settle(&mut self, speaker: usize) {
        self.host.step();
        while self.host.device.is_busy() {
            self.host.step();
        }
        for frame in self.host.card.sent.drain(..) {
            self.peers.iter_mut().for_each(|peer| peer.hear(&frame));
        }
        assert!(self.host.manager.connections() <= MAX_CONNECTIONS);
        while let Some(event) = self.host.manager.next_event() {
            let (key, data) = match &event {
                Event::Request {
                    id, private_data, ..
                } => {
                    assert!(!self.known.contains(id));
                    self.known.push(*id);
                    (b"MPA ID Req Frame", private_data)
                }
                Event::Rejected { private_data, .. } => (b"MPA ID Rep Frame", private_data),
                Event::Established { private_data, .. } if !private_data.is_empty() => {
                    (b"MPA ID Rep Frame", private_data)
                }
                _ => continue,
            };
            self.accepted = true;
            assert!(self.known.contains(&event.id()) && data.len() <= MAX_PRIVATE_DATA);
            if self.orderly {
                self.peers[speaker].assert_sent(key, data);
            }
        }
    }
}

pub fn run(bytes: &[u8]) -> bool {
    let fabric = Fabric::new();
    fabric.configure(|settings| settings.quiet = true);
    let function = fabric.add_function(MAC, 2 << 20);
    let mut host = Endpoint::open(function.clone(), Card::default(), ADDRESS, 24).expect("opens");
    let mut options = Options::default();
    (options.max_connections, options.max_handshakes) = (MAX_CONNECTIONS, 2);
    let timeout = options.timeout;
    host.manager = Manager::new(options);
    host.manager.listen(PORT).expect("it is not port 0");
    host.card.arriving.push_back(arp_request());
    let mut scene = Scene {
        host,
        peers: [0, 1, 2, 3].map(|number| Peer {
            port: FIRST_PEER_PORT + number,
            remote_port: PORT,
            ..Peer::default()
        }),
        queues: Vec::new(),
        known: Vec::new(),
        orderly: true,
        accepted: false,
    };
    let mut input = Input(bytes);
    while let Some(step) = input.step() {
        scene.act(step, &mut input);
    }

    for _ in 0..4 {
        (scene.known.iter()).for_each(|&id| scene.host.manager.disconnect(id));
        scene.wait(timeout);
        scene.settle(0);
    }
    assert_eq!(scene.host.manager.connections(), 0);
    assert_eq!(scene.host.sockets.iter().count(), 0);
    let accepted = scene.accepted;
    drop(scene);
    assert_eq!(function.frames_in_use(), 0);
    // A peer can name any cookie, and the driver has no way to tell a false one.
    let mut violations = fabric.take_violations();
    violations.retain(|violation| violation.rule != Rule::Connection);
    assert_eq!(violations, []);
    accepted
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mpa =
        |key: &[u8], flags| [key, &[flags, 129, 0, 2, 0, 1, 0, 0, 0, 0, 0, 1], b"hi"].concat();
    let data = |bytes: &[u8]| [&[DATA], &chunk(bytes)[..]].concat();
    let request = mpa(b"MPA ID Req Frame", 0);
    let reply = |flags| data(&mpa(b"MPA ID Rep Frame", flags));
    let stranger = Peer {
        port: 7,
        remote_port: PORT,
        ..Peer::default()
    };
    let raw = [&[RAW_FRAME], &chunk(&stranger.segment(SYN, 9, &[]))[..]].concat();
    let odd = [&[ODD_SEGMENT][..], &[0; 8], &[ACK, 9, 0], &chunk(&request)].concat();
    let (start, end) = request.split_at(19);
    vec![
        [&[OPEN], &data(&request)[..], &[ACCEPT, WAIT, 1, FINISH]].concat(),
        [&[OPEN], &data(start)[..], &data(end), &[REJECT, OPEN]].concat(),
        [&[DIAL, ANSWER_DIAL], &reply(0)[..], &[DISCONNECT]].concat(),
        [&[DIAL, ANSWER_DIAL], &reply(0x20)[..]].concat(),
        [&raw[..], &[OPEN], &odd].concat(),
    ]
}
