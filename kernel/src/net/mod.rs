//! The network card, its address, and the control core's TCP/IP stack for all but NVMe/TCP.

mod frame;
mod ring;

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use erdma::cm::Manager;
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, RxToken};
use smoltcp::socket::{dhcpv4, udp};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, Ipv4Cidr};

use crate::config::{self, Address};
use frame::Filtered;
pub(crate) use frame::{Ends, Segment, Taken};
pub(crate) use ring::FrameRing;

/// The most frames that a turn takes from the card.
const FRAMES_PER_TURN: usize = 64;
const DHCP_RETRY: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(2);
/// Where the vendor's driver sends its connection requests when it poses as RoCEv2.
const COMPATIBILITY_PORT: u16 = 4791;
const COMPATIBILITY_WARNING_GAP: Duration = Duration::from_secs(10);

/// The network card. If there is an adapter, it is the one with that MAC address.
pub trait Card: phy::Device {
    /// Its MAC address.
    fn mac(&self) -> [u8; 6];
    /// Whether the link is up. It is asked a few times a second.
    fn link_is_up(&self) -> bool;
    /// Whether a frame has arrived. It is asked on every turn, so it must be cheap.
    fn frame_waiting(&self) -> bool;
}

#[cfg(feature = "image")]
impl Card for boot::virtio::Net {
    fn mac(&self) -> [u8; 6] {
        self.mac()
    }

    fn link_is_up(&self) -> bool {
        self.link_is_up()
    }

    #[inline]
    fn frame_waiting(&self) -> bool {
        self.frame_waiting()
    }
}

/// Takes the segments of NVMe/TCP.
pub(crate) trait SegmentSink {
    /// Whether the card's next frame should be taken now.
    fn has_room(&mut self) -> bool;

    /// Returns false if the segment is for none of its connections.
    fn take(&mut self, segment: &Segment, frame: &[u8], answer: impl phy::TxToken) -> bool;
}

#[inline]
pub(crate) fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64)
}

/// How far the network has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    NoLink,
    NoAddress,
    Up(Ipv4Addr),
}

pub(crate) struct Network<C> {
    card: C,
    interface: Interface,
    sockets: SocketSet<'static>,
    /// The frames that wait for this stack.
    frames: VecDeque<Vec<u8>>,
    dhcp: Option<SocketHandle>,
    compatibility: SocketHandle,
    next_compatibility_warning: Duration,
    link_is_up: bool,
    /// When to poll if no frame arrives.
    due: Option<Duration>,
}

impl<C: Card> Network<C> {
    pub fn new(mut card: C, config: &config::Network, seed: u64, now: Duration) -> Self {
        let mut settings = iface::Config::new(EthernetAddress(card.mac()).into());
        settings.random_seed = seed;
        let interface = Interface::new(settings, &mut card, instant(now));
        let mut sockets = SocketSet::new(Vec::new());
        let mut network = Self {
            link_is_up: card.link_is_up(),
            card,
            interface,
            frames: VecDeque::new(),
            dhcp: (config.address == Address::Dhcp).then(|| sockets.add(dhcp_socket())),
            compatibility: sockets.add(compatibility_socket()),
            sockets,
            next_compatibility_warning: Duration::ZERO,
            due: Some(now),
        };
        if let Address::Static { ip, prefix_len } = config.address {
            network.set_address(Some(Ipv4Cidr::new(ip, prefix_len)), config.gateway);
        }
        network
    }

    /// The sockets, for other servers. After a change to one, call [`wake`](Self::wake).
    pub fn sockets(&mut self) -> &mut SocketSet<'static> {
        &mut self.sockets
    }

    /// Has the next turn poll the stack.
    pub fn wake(&mut self) {
        self.due = Some(Duration::ZERO);
    }

    /// The largest IP packet that the link carries.
    pub fn mtu(&self) -> u32 {
        self.card.capabilities().ip_mtu() as u32
    }

    pub fn standing(&self) -> Standing {
        match self.interface.ipv4_addr() {
            _ if !self.link_is_up => Standing::NoLink,
            None => Standing::NoAddress,
            Some(address) => Standing::Up(address),
        }
    }

    pub fn card(&mut self) -> &mut C {
        &mut self.card
    }

    pub fn check_link(&mut self) {
        self.link_is_up = self.card.link_is_up();
    }

    /// Takes a turn's frames from the card. Returns whether any waited.
    #[inline]
    pub fn receive(&mut self, now: Duration, sink: &mut impl SegmentSink) -> bool {
        let has_frame = self.card.frame_waiting();
        if has_frame {
            self.sort_frames(now, sink);
        }
        has_frame
    }

    #[inline(never)]
    fn sort_frames(&mut self, now: Duration, sink: &mut impl SegmentSink) {
        let address = self.interface.ipv4_addr();
        for _ in self.frames.len()..FRAMES_PER_TURN {
            let Some((frame, answer)) = sink
                .has_room()
                .then(|| self.card.receive(instant(now)))
                .flatten()
            else {
                break;
            };
            frame.consume(|frame| {
                let segment = Segment::of(frame).filter(|it| Some(*it.ends.local.ip()) == address);
                if !segment.is_some_and(|segment| sink.take(&segment, frame, answer)) {
                    self.frames.push_back(frame.into());
                }
            });
        }
    }

    /// Whether [`poll`](Self::poll) has a frame or a timer to see to.
    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        !self.frames.is_empty() || self.due.is_some_and(|due| now >= due)
    }

    /// Runs the stack. RDMA's connection `manager` does that, since it has sockets of its own.
    pub fn poll(&mut self, now: Duration, manager: &mut Manager) {
        let mut card = Filtered {
            frames: &mut self.frames,
            card: &mut self.card,
        };
        manager.poll(now, &mut self.interface, &mut card, &mut self.sockets);
        self.follow_dhcp();
        self.warn_of_compatibility_mode(now);
        self.due = manager.poll_at(now, &mut self.interface, &self.sockets);
    }

    fn follow_dhcp(&mut self) {
        let Some(handle) = self.dhcp else { return };
        match self.sockets.get_mut::<dhcpv4::Socket>(handle).poll() {
            Some(dhcpv4::Event::Configured(dhcpv4::Config {
                address, router, ..
            })) => {
                self.set_address(Some(address), router);
            }
            Some(dhcpv4::Event::Deconfigured) => self.set_address(None, None),
            None => {}
        }
    }

    fn set_address(&mut self, address: Option<Ipv4Cidr>, gateway: Option<Ipv4Addr>) {
        // smoltcp panics on an address that is not a host's, and a DHCP server may offer any.
        let is_host =
            |ip: Ipv4Addr| !(ip.is_multicast() || ip.is_broadcast() || ip.is_unspecified());
        self.interface.update_ip_addrs(|addresses| {
            addresses.clear();
            addresses.extend(
                address
                    .filter(|cidr| is_host(cidr.address()))
                    .map(Into::into),
            );
        });
        let routes = self.interface.routes_mut();
        routes.remove_default_ipv4_route();
        if let Some(gateway) = gateway.filter(|&gateway| is_host(gateway)) {
            routes
                .add_default_ipv4_route(gateway)
                .expect("the table's one route was just removed");
        }
    }

    fn warn_of_compatibility_mode(&mut self, now: Duration) {
        let socket = self.sockets.get_mut::<udp::Socket>(self.compatibility);
        while let Ok((_, sender)) = socket.recv() {
            if now >= self.next_compatibility_warning {
                self.next_compatibility_warning = now + COMPATIBILITY_WARNING_GAP;
                log::warn!(
                    "{} tried to connect in erdma's compatibility mode, which cannot reach this \
                     appliance: load erdma on that host with compat_mode=N",
                    sender.endpoint.addr
                );
            }
        }
    }
}

fn dhcp_socket() -> dhcpv4::Socket<'static> {
    let mut socket = dhcpv4::Socket::new();
    let mut retry = socket.get_retry_config();
    retry.discover_timeout = DHCP_RETRY;
    socket.set_retry_config(retry);
    socket
}

fn compatibility_socket() -> udp::Socket<'static> {
    let buffer = |bytes| udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY], vec![0; bytes]);
    let mut socket = udp::Socket::new(buffer(1500), buffer(0));
    socket
        .bind(COMPATIBILITY_PORT)
        .expect("a new socket takes any port but 0");
    socket
}
