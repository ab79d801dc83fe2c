//! The network card's TCP/IP stack: the address, DHCP, and both transports' connections on top.

use alloc::vec;
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use erdma::Machine;
use erdma::cm::{self, Manager};
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy;
use smoltcp::socket::{dhcpv4, udp};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, Ipv4Cidr};

use crate::config::{self, Address};
use crate::tcp::Server;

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

/// How far the network has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    NoLink,
    NoAddress,
    Up(Ipv4Addr),
}

pub(super) struct Network<M: Machine, C> {
    card: C,
    interface: Interface,
    sockets: SocketSet<'static>,
    manager: Manager,
    streams: Server<M>,
    dhcp: Option<SocketHandle>,
    compatibility: SocketHandle,
    next_compatibility_warning: Duration,
    link_is_up: bool,
    /// When to poll if no frame arrives.
    due: Option<Duration>,
}

impl<M: Machine, C: Card> Network<M, C> {
    pub fn new(
        mut card: C,
        streams: Server<M>,
        config: &config::Network,
        seed: u64,
        now: Duration,
    ) -> Self {
        let mut settings = iface::Config::new(EthernetAddress(card.mac()).into());
        settings.random_seed = seed;
        let interface = Interface::new(
            settings,
            &mut card,
            Instant::from_micros(now.as_micros() as i64),
        );
        let mut sockets = SocketSet::new(Vec::new());
        let mut network = Self {
            link_is_up: card.link_is_up(),
            card,
            interface,
            manager: Manager::new(cm::Options::default()),
            streams,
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

    pub fn mac(&self) -> [u8; 6] {
        self.card.mac()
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

    /// The manager, for a call that gives the next poll something to do.
    pub fn manager(&mut self) -> &mut Manager {
        self.wake();
        &mut self.manager
    }

    pub fn manager_failure(&self) -> Option<erdma::Error> {
        self.manager.failure()
    }

    pub fn streams(&mut self) -> &mut Server<M> {
        &mut self.streams
    }

    /// Sends a turn's share of what NVMe/TCP has to send. Returns whether it had any.
    #[inline]
    pub fn transmit(&mut self, now: Duration) -> bool {
        let is_due = self.streams.is_due(now);
        if is_due {
            (self.streams).transmit(now, &mut self.interface, &mut self.card);
        }
        is_due
    }

    pub fn next_event(&mut self) -> Option<cm::Event> {
        self.manager.next_event()
    }

    pub fn check_link(&mut self) {
        self.link_is_up = self.card.link_is_up();
    }

    /// Polls the stack if a frame has arrived or a timer is due. Returns whether it did.
    pub fn poll(&mut self, now: Duration) -> bool {
        let has_frame = self.card.frame_waiting();
        if has_frame {
            (self.streams).receive(now, &mut self.interface, &mut self.card);
        }
        let has_news = self.streams.has_rest() || self.manager.has_messages();
        if !has_news && self.due.is_none_or(|due| now < due) {
            return has_frame;
        }
        let mut card = self.streams.rest(&mut self.card);
        (self.manager).poll(now, &mut self.interface, &mut card, &mut self.sockets);
        self.follow_dhcp();
        self.warn_of_compatibility_mode(now);
        self.due = self
            .manager
            .poll_at(now, &mut self.interface, &self.sockets);
        true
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
