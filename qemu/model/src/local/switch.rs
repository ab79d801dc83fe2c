//! An Ethernet switch in memory, for the TCP that sets connections up.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket};

use crate::lock;

/// A 1,500-byte packet and its Ethernet header.
const MAX_FRAME: usize = 1514;
/// A port that nobody reads drops frames beyond this many.
const BACKLOG: usize = 8192;

struct Inbox {
    mac: [u8; 6],
    link_up: AtomicBool,
    queues: Mutex<Queues>,
}

/// How a card with several queues picks the one for a TCP segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steering {
    /// The queue on which its connection last sent, or else the first.
    Following,
    /// Always the same for a connection, whatever the driver does.
    Hashing,
}

struct Queues {
    frames: Vec<VecDeque<Vec<u8>>>,
    steering: Steering,
    /// By the peer's port and our own.
    last_sent: HashMap<[u16; 2], usize>,
}

impl Queues {
    fn new(count: usize, steering: Steering) -> Self {
        Self {
            frames: vec![VecDeque::new(); count],
            steering,
            last_sent: HashMap::new(),
        }
    }

    fn push(&mut self, frame: &[u8]) {
        let queue = ports(frame).map_or(0, |ports| match self.steering {
            Steering::Following => self.last_sent.get(&ports).copied().unwrap_or(0),
            Steering::Hashing => usize::from(ports[0]) % self.frames.len(),
        });
        if self.frames[queue].len() < BACKLOG {
            self.frames[queue].push_back(frame.to_vec());
        }
    }
}

/// The source and the destination of a TCP segment in IPv4.
fn ports(frame: &[u8]) -> Option<[u16; 2]> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
    let segment = TcpPacket::new_checked(packet.payload()).ok()?;
    let is_tcp =
        (frame.ethertype(), packet.next_header()) == (EthernetProtocol::Ipv4, IpProtocol::Tcp);
    is_tcp.then(|| [segment.src_port(), segment.dst_port()])
}

#[derive(Clone, Default)]
pub(crate) struct Switch {
    ports: Arc<Mutex<Vec<Weak<Inbox>>>>,
}

impl Switch {
    pub fn port(&self, mac: [u8; 6]) -> Port {
        let inbox = Arc::new(Inbox {
            mac,
            link_up: AtomicBool::new(true),
            queues: Queues::new(1, Steering::Following).into(),
        });
        let mut ports = lock(&self.ports);
        ports.retain(|port| port.strong_count() > 0);
        ports.push(Arc::downgrade(&inbox));
        Port {
            switch: self.clone(),
            inbox,
            queue: 0,
        }
    }
}

/// A network card on the fabric's switch. Clones are the same card; the last one unplugs it.
#[derive(Clone)]
pub struct Port {
    switch: Switch,
    inbox: Arc<Inbox>,
    queue: usize,
}

impl Port {
    /// The card's address.
    pub fn mac(&self) -> [u8; 6] {
        self.inbox.mac
    }

    /// Whether a frame is waiting to be received.
    pub fn has_frame(&self) -> bool {
        !lock(&self.inbox.queues).frames[self.queue].is_empty()
    }

    /// Empties the card, and gives it `more` queues beside the first. Each is a port to use as this one.
    pub fn add_queues(&self, more: usize, steering: Steering) -> Vec<Self> {
        *lock(&self.inbox.queues) = Queues::new(1 + more, steering);
        (1..=more)
            .map(|queue| Self {
                queue,
                ..self.clone()
            })
            .collect()
    }

    /// Plugs the cable in or pulls it. While it is out, frames vanish in both directions.
    pub fn set_link(&self, up: bool) {
        self.inbox.link_up.store(up, Ordering::Relaxed);
    }

    fn send(&self, frame: &[u8]) {
        let Ok(header) = EthernetFrame::new_checked(frame) else {
            return;
        };
        if let Some([own, peer]) = ports(frame) {
            lock(&self.inbox.queues)
                .last_sent
                .insert([peer, own], self.queue);
        }
        let to = header.dst_addr();
        for port in lock(&self.switch.ports).iter().filter_map(Weak::upgrade) {
            let addressed = to.is_multicast() || to.0 == port.mac;
            let linked = [&port, &self.inbox]
                .iter()
                .all(|end| end.link_up.load(Ordering::Relaxed));
            if addressed && linked && !Arc::ptr_eq(&port, &self.inbox) {
                lock(&port.queues).push(frame);
            }
        }
    }
}

/// A frame that has arrived at a [`Port`].
pub struct Received(Vec<u8>);

/// Leave to send one frame from a [`Port`].
pub struct Sender<'a>(&'a Port);

impl phy::Device for Port {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Received, Sender<'_>)> {
        let frame = lock(&self.inbox.queues).frames[self.queue].pop_front()?;
        Some((Received(frame), Sender(self)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sender<'_>> {
        Some(Sender(self))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = MAX_FRAME;
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = vec![0; len];
        let result = fill(&mut frame);
        self.0.send(&frame);
        result
    }
}
