//! All that a peer can send the connection manager in RoCEv2 mode.
//!
//! The input plays the peer's datagrams and the manager's caller. A request must be reported only
//! with what a datagram held, each connection ends at most once, the limit holds throughout, and
//! once the caller has let go, nothing may remain.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use erdma::cm::{Compatibility, ConnectionId, Endpoint, Event, Manager, Options};
use erdma::{
    Access, Address, AddressHandle, Cq, Memory, Qp, QpOptions, Queue, Recipient, Region, Request,
};
use erdma_model::{Fabric, Function, Port};

use crate::input::{Input, chunk};

pub(super) const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
pub(super) const PEER_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PORT: u16 = 4420;
const QKEY: u32 = 0x8001_0000;
const MAX_CONNECTIONS: usize = 3;
const MAX_QPS: usize = 6;
pub(super) const MESSAGE: usize = 256;
/// Where a message has its sender's name for the connection, and then its receiver's.
pub(super) const NAMES: usize = 24;
const ROUTING_HEADER: usize = 40;
/// The peer's buffer has what it sends, and from here what it receives.
const INBOX: usize = 512;

pub(super) const SEND: u8 = 0;
/// The same, addressed to the connection that the manager last wrote of.
const ANSWER: u8 = 1;
const ACCEPT: u8 = 2;
const REJECT: u8 = 3;
const DISCONNECT: u8 = 4;
const DIAL: u8 = 5;
const WAIT: u8 = 6;
const DROP_QP: u8 = 7;
/// With a send, it leaves the bytes at their own length.
pub(super) const UNPADDED: u8 = 31 << 3;

pub(super) type Node = Endpoint<Function, Port>;

/// The other end, which sends what the input says.
pub(super) trait Peer: Sized {
    const IS_ROCE: bool;

    fn new(fabric: &Fabric, host: &Node) -> erdma::Result<Self>;
    /// Gives the message that the manager may see.
    fn send(&mut self, bytes: Vec<u8>) -> erdma::Result<Vec<u8>>;
    fn step(&mut self) -> erdma::Result<()>;
    /// The manager's name for the connection that it last wrote of.
    fn last_name(&self) -> [u8; 4];
}

/// It answers ARP through its endpoint, and has the general services QP itself.
struct AdapterPeer {
    node: Node,
    qp: Qp<Function>,
    cq: Cq<Function>,
    memory: Memory,
    region: Region,
    handle: AddressHandle,
    last_name: [u8; 4],
}

fn open(fabric: &Fabric, address: Ipv4Addr) -> Node {
    let mac = [2, 0, 0, 0, 0, address.octets()[3]];
    let function = fabric.add_function(mac, 2 << 20);
    Endpoint::open(function, fabric.port(mac), address, 24).expect("opens")
}

impl Peer for AdapterPeer {
    const IS_ROCE: bool = true;

    fn new(fabric: &Fabric, host: &Node) -> erdma::Result<Self> {
        let mut node = open(fabric, PEER_ADDRESS);
        drop_manager(&mut node);
        let (_, cq) = node.create_queues(4)?;
        let (memory, region) = node.create_buffer(2 * INBOX, Access::LOCAL_WRITE)?;
        let (device, pd) = (&mut node.device, &node.pd);
        device.step();
        device.wait(device.set_gid(0, Some(PEER_ADDRESS.into())))?;
        let options = QpOptions::new(4, 1).general_services(QKEY);
        let qp = device.wait(device.create_qp(pd, cq.handle(), options))?;
        let address = Address::new(0, ADDRESS.into(), host.device.info().mac);
        let handle = device.wait(device.create_address_handle(pd, &address))?;
        let last_name = [0; 4];
        Ok(Self {
            node,
            qp,
            cq,
            memory,
            region,
            handle,
            last_name,
        })
    }

    fn send(&mut self, bytes: Vec<u8>) -> erdma::Result<Vec<u8>> {
        self.memory.write(0, &bytes)?;
        let sge = self.region.sge(..bytes.len())?;
        let request = Request::send_to(&sge, Recipient::new(&self.handle, 1, QKEY));
        self.qp.post_batch([request.signalled()])?;
        Ok(bytes)
    }

    fn last_name(&self) -> [u8; 4] {
        self.last_name
    }

    fn step(&mut self) -> erdma::Result<()> {
        self.node.step();
        while let Some(completion) = self.cq.poll() {
            self.qp.complete(&completion)?;
            if completion.queue() == Queue::Receive {
                assert_eq!(completion.length() as usize, ROUTING_HEADER + MESSAGE);
                self.last_name = self.memory.read_value(INBOX + ROUTING_HEADER + NAMES)?;
            }
        }
        if self.qp.receive_room() > 0 {
            self.qp.post_receive(self.region.sge(INBOX..)?, 0)?;
            self.qp.ring();
        }
        Ok(())
    }
}

/// Frees the general services QP.
fn drop_manager(node: &mut Node) {
    node.manager = Manager::default();
    while node.device.is_busy() {
        node.device.step();
    }
}

struct Scene<P> {
    host: Node,
    peer: P,
    queues: Vec<(Qp<Function>, Cq<Function>)>,
    live: BTreeSet<ConnectionId>,
    sent: Vec<Vec<u8>>,
    accepted: bool,
}

impl<P: Peer> Scene<P> {
    fn act(&mut self, step: u8, input: &mut Input) {
        let chosen = self
            .live
            .iter()
            .cycle()
            .nth(usize::from(step >> 3))
            .copied();
        match (step & 7, chosen) {
            (kind @ (SEND | ANSWER), _) => {
                let mut bytes = input.chunk().to_vec();
                // Most inputs are padded to a whole message.
                bytes.resize(
                    if step & UNPADDED == UNPADDED {
                        bytes.len().min(INBOX)
                    } else {
                        MESSAGE
                    },
                    0,
                );
                if let Some(name) = bytes
                    .get_mut(NAMES + 4..NAMES + 8)
                    .filter(|_| kind == ANSWER)
                {
                    name.copy_from_slice(&self.peer.last_name());
                }
                self.sent
                    .push(self.peer.send(bytes).expect("its ring has room"));
            }
            (ACCEPT, Some(id)) if self.add_queues() => {
                let (qp, _) = &self.queues[self.queues.len() - 1];
                _ = self.host.manager.accept(id, qp.handle(), b"yes");
            }
            (REJECT, Some(id)) if self.host.manager.reject(id, b"no").is_ok() => {
                self.live.remove(&id);
            }
            (DISCONNECT, Some(id)) => {
                self.host.manager.disconnect(id);
                self.live.remove(&id);
            }
            (DIAL, _) if self.add_queues() => {
                let (qp, _) = &self.queues[self.queues.len() - 1];
                let peer = SocketAddrV4::new(PEER_ADDRESS, PORT);
                self.live
                    .extend(self.host.manager.connect(qp.handle(), peer, b"hi"));
            }
            (WAIT, _) => self.wait(Duration::from_millis(500) * u32::from(step >> 3)),
            (DROP_QP, _) => drop(self.queues.pop()),
            _ => {}
        }
        self.settle();
    }

    fn add_queues(&mut self) -> bool {
        let has_room = self.queues.len() < MAX_QPS;
        (self.queues).extend(has_room.then(|| self.host.create_queues(1).expect("it has memory")));
        has_room
    }

    fn wait(&mut self, time: Duration) {
        self.host.device.machine().fabric().advance(time);
    }

    fn settle(&mut self) {
        for _ in 0..100 {
            self.host.step();
            self.peer.step().expect("the peer's own work is in order");
            assert!(self.host.manager.connections() <= MAX_CONNECTIONS);
            while let Some(event) = self.host.manager.next_event() {
                self.check(event);
            }
            let Node {
                device,
                manager,
                interface,
                sockets,
                card,
                ..
            } = &mut self.host;
            let now = device.machine().fabric().time();
            let is_due = manager.poll_at(now, interface, sockets) == Some(now);
            if !(is_due || device.is_busy() || card.has_frame()) {
                return assert_eq!(manager.failure(), None);
            }
        }
        panic!("the manager never rests");
    }

    fn check(&mut self, event: Event) {
        match event {
            Event::Request {
                id,
                local,
                peer,
                private_data,
                ..
            } => {
                assert_eq!(
                    (local, *peer.ip()),
                    (SocketAddrV4::new(ADDRESS, PORT), PEER_ADDRESS)
                );
                assert!(self.sent.iter().any(|it| it.ends_with(&private_data)));
                assert!(self.live.insert(id));
            }
            Event::Established { id, .. } => {
                assert!(self.live.contains(&id));
                self.accepted = true;
            }
            ending => {
                assert!(self.live.remove(&ending.id()));
                self.accepted |= matches!(ending, Event::Rejected { .. });
            }
        }
    }
}

pub fn run(bytes: &[u8]) -> bool {
    play::<AdapterPeer>(bytes)
}

pub(super) fn play<P: Peer>(bytes: &[u8]) -> bool {
    let fabric = Fabric::new();
    fabric.configure(|settings| (settings.roce, settings.quiet) = (P::IS_ROCE, true));
    let mut host = open(&fabric, ADDRESS);
    drop_manager(&mut host);
    let mut options = Options::default();
    (options.max_connections, options.max_handshakes) = (MAX_CONNECTIONS, 2);
    let timeout = options.timeout;
    host.manager = Manager::new(options);
    (host.manager).enable_compatibility(Compatibility::AcceptAndConnect);
    host.manager
        .attach(&mut host.device)
        .expect("the QP is free");
    host.manager.listen(PORT).expect("it is not port 0");
    let (function, before) = (host.device.machine().clone(), host.device.objects());
    let mut scene = Scene {
        peer: P::new(&fabric, &host).expect("opens"),
        host,
        queues: Vec::new(),
        live: BTreeSet::new(),
        sent: Vec::new(),
        accepted: false,
    };
    scene.settle();
    let mut input = Input(bytes);
    while let Some(step) = input.step() {
        scene.act(step, &mut input);
    }

    scene.queues.clear();
    for _ in 0..3 {
        std::mem::take(&mut scene.live)
            .into_iter()
            .for_each(|id| scene.host.manager.disconnect(id));
        scene.settle();
        scene.wait(timeout);
    }
    assert_eq!(
        (
            scene.host.manager.connections(),
            scene.host.device.objects()
        ),
        (0, before)
    );
    let accepted = scene.accepted;
    drop(scene);
    assert_eq!(function.frames_in_use(), 0);
    fabric.assert_clean();
    accepted
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Offsets count from the names.
    let message = |step: u8, attribute: u8, fields: &[(usize, &[u8])]| {
        let mut bytes = [0; MESSAGE];
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        (bytes[17], bytes[NAMES + 3]) = (attribute, 9);
        for (at, field) in fields {
            bytes[NAMES + at..][..field.len()].copy_from_slice(field);
        }
        [&[step], &chunk(&bytes)[..]].concat()
    };
    let request = &message(
        SEND,
        0x10,
        &[
            (12, &[1, 6, 0x11, 0x44]),
            (32, &[0, 0, 5]),
            (141, &[0x40, 0, 7]),
            (156, &PEER_ADDRESS.octets()),
            (172, &ADDRESS.octets()),
        ],
    )[..];
    let answer = |attribute, fields| message(ANSWER, attribute, fields);
    let (ready, reply) = (
        &answer(0x14, &[])[..],
        &answer(0x13, &[(12, &[0, 0, 5])])[..],
    );
    vec![
        [
            request,
            request,
            &[ACCEPT],
            request,
            ready,
            &answer(0x15, &[(8, &[0, 0, 2])]),
            request,
        ]
        .concat(),
        [
            request,
            &[REJECT],
            request,
            &[ACCEPT, WAIT | 3 << 3],
            ready,
            &[DROP_QP],
        ]
        .concat(),
        [
            &[DIAL],
            &answer(0x11, &[])[..],
            reply,
            reply,
            &[DISCONNECT],
            &answer(0x16, &[]),
        ]
        .concat(),
        [
            &[DIAL],
            &answer(0x12, &[(10, &[0, 28])])[..],
            &[SEND | UNPADDED],
            &chunk(&[0; 300]),
        ]
        .concat(),
    ]
}
