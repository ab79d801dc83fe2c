//! The control core's TCP/IP stack on one VLAN of one card.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, Ipv6Addr};
use core::time::Duration;

use erdma::cm::Manager;
use nvmf::Addresses;
use smoltcp::iface::{self, Interface, Route, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::socket::dhcpv4;
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpPacket, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, IpCidr,
};

use super::frame::MACS_SIZE;
use super::lease::{Lease, dhcp_socket};
use super::link::{Link, Sender};
use super::{Card, Taken, instant};
use crate::config;

/// The most frames that wait for a stack.
const BACKLOG: usize = 64;
/// And their most bytes, since a card may join segments.
const BACKLOG_BYTES: usize = 600 << 10;

pub(super) struct Endpoint {
    config: config::Network,
    lease: Lease,
    interface: Interface,
    seed: u64,
    /// The card's MTU at the boot.
    default_mtu: u16,
    pub mtu: u16,
    pub addresses: Addresses,
    pub sockets: SocketSet<'static>,
    dhcp: Option<SocketHandle>,
    frames: VecDeque<Vec<u8>>,
    /// The sum of their lengths.
    bytes: usize,
    /// When to poll if no frame arrives.
    pub due: Option<Duration>,
}

impl Endpoint {
    pub fn new(config: &config::Network, link: &mut Link<impl Card>, seed: u64) -> Self {
        let (lease, mut sockets) = (Lease::of_file(config), SocketSet::new(Vec::new()));
        let settings = iface::Config::new(EthernetAddress(link.card.mac()).into());
        let mut endpoint = Self {
            config: *config,
            dhcp: lease.is_none().then(|| sockets.add(dhcp_socket())),
            lease: lease.unwrap_or_default(),
            interface: Interface::new(settings, &mut link.card, Instant::ZERO),
            seed,
            default_mtu: link.card.default_mtu(),
            mtu: 0,
            addresses: Addresses::default(),
            sockets,
            frames: VecDeque::new(),
            bytes: 0,
            due: Some(Duration::ZERO),
        };
        endpoint.follow_lease(link, Duration::ZERO);
        endpoint
    }

    /// 0 for none.
    #[inline]
    pub fn vlan(&self) -> u16 {
        self.config.vlan.unwrap_or(0)
    }

    /// How many more frames may wait.
    pub fn room(&self) -> usize {
        usize::from(self.bytes < BACKLOG_BYTES) * (BACKLOG - self.frames.len())
    }

    /// Keeps a `frame` for the next poll, without its tag. `rest` starts at its EtherType.
    pub fn push(&mut self, frame: &[u8], rest: &[u8]) {
        if self.room() > 0 {
            self.frames.push_back([&frame[..MACS_SIZE], rest].concat());
            self.bytes += MACS_SIZE + rest.len();
        }
    }

    #[inline]
    pub fn is_due(&self, now: Duration) -> bool {
        !self.frames.is_empty() || self.due.is_some_and(|due| now >= due)
    }

    /// Runs the stack. RDMA's connection `manager` does that if it has sockets here.
    pub fn poll(
        &mut self,
        now: Duration,
        link: &mut Link<impl Card>,
        manager: Option<&mut Manager>,
    ) {
        let Self {
            interface, sockets, ..
        } = self;
        let mut wire = Wire {
            sender: Sender(link, self.config.vlan.unwrap_or(0)),
            frames: &mut self.frames,
            mtu: self.mtu,
            alias: self.addresses.v4.zip(self.lease.outside_router()),
        };
        self.due = match manager {
            Some(manager) => {
                manager.poll(now, interface, &mut wire, sockets);
                manager.poll_at(now, interface, sockets)
            }
            None => {
                interface.poll(instant(now), &mut wire, sockets);
                let delay = interface.poll_delay(instant(now), sockets);
                delay.map(|delay| now + Duration::from(delay))
            }
        };
        self.bytes = self.frames.iter().map(Vec::len).sum();
        let news = (self.dhcp).and_then(|it| sockets.get_mut::<dhcpv4::Socket>(it).poll());
        let lease = news.map(|event| match event {
            dhcpv4::Event::Configured(offer) => Lease::of_dhcp(&offer),
            dhcpv4::Event::Deconfigured => Lease::default(),
        });
        if let Some(lease) = lease.filter(|it| *it != self.lease) {
            (self.lease, self.due) = (lease, Some(now));
            self.follow_lease(link, now);
        }
    }

    /// Makes the interface anew, since that alone changes its MTU.
    fn follow_lease(&mut self, link: &mut Link<impl Card>, now: Duration) {
        let Self { config, lease, .. } = &*self;
        let wanted = config.mtu.or(lease.mtu).unwrap_or(self.default_mtu);
        let mtu = link.card.allow_mtu(wanted);
        if mtu != wanted {
            log::warn!("the MTU is {mtu}, as the network card cannot have {wanted}");
        }
        let mac = link.card.mac();
        let mut settings = iface::Config::new(EthernetAddress(mac).into());
        settings.random_seed = self.seed.wrapping_add(now.as_nanos() as u64);
        let mut wire = Wire {
            sender: Sender(link, 0),
            frames: &mut VecDeque::new(),
            mtu,
            alias: None,
        };
        let mut interface = Interface::new(settings, &mut wire, instant(now));
        interface.update_ip_addrs(|all| {
            all.extend(lease.address.map(IpCidr::from));
            let both = (config.address6.into_iter()).flat_map(|it| [it, (link_local(mac), 64)]);
            all.extend(both.map(|(ip, prefix_len)| IpCidr::new(ip.into(), prefix_len)));
        });
        let own = lease.address.map(|it| it.address());
        let alias = own.filter(|_| lease.outside_router().is_some());
        interface.routes_mut().update(|all| {
            all.extend(lease.routes.iter().map(|&(to, router)| {
                let via = alias.filter(|_| lease.outside_router() == Some(router));
                Route {
                    cidr: to.into(),
                    ..Route::new_ipv4_gateway(via.unwrap_or(router))
                }
            }));
            all.extend(config.gateway6.map(Route::new_ipv6_gateway));
        });
        let v6 = config.address6.map(|(ip, _)| ip);
        (self.interface, self.mtu, self.addresses) = (interface, mtu, Addresses { v4: own, v6 });
    }
}

/// RFC 4291, appendix A.
fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    let id = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(id))
}

/// Our own address, and the router for which it stands in the stack's routes. smoltcp hears ARP
/// only from its own subnet, so a router outside that is renamed in ARP, on the way in and out.
type Alias = Option<(Ipv4Addr, Ipv4Addr)>;

fn arp_in(frame: &mut [u8]) -> Option<ArpPacket<&mut [u8]>> {
    let kind = EthernetFrame::new_checked(&*frame).ok()?.ethertype();
    let packet = ArpPacket::new_checked(&mut frame[ETHERNET_HEADER_LEN..]).ok();
    packet.filter(|_| kind == EthernetProtocol::Arp)
}

/// The link as the stack sees it: with only its own frames, and none of NVMe/TCP's.
struct Wire<'a, C> {
    sender: Sender<'a, C>,
    frames: &'a mut VecDeque<Vec<u8>>,
    mtu: u16,
    alias: Alias,
}

impl<'a, C: phy::Device> phy::Device for Wire<'a, C> {
    type RxToken<'b>
        = Taken<Vec<u8>>
    where
        Self: 'b;
    type TxToken<'b>
        = Renaming<<Sender<'a, C> as phy::Device>::TxToken<'b>>
    where
        Self: 'b;

    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        self.frames.front()?;
        let answer = Renaming(self.sender.transmit(now)?, self.alias);
        let mut frame = self.frames.pop_front()?;
        if let Some((own, router)) = self.alias
            && let Some(mut arp) = arp_in(&mut frame)
            && arp.source_protocol_addr() == router.octets()
        {
            arp.set_source_protocol_addr(&own.octets());
        }
        Some((Taken(frame), answer))
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        Some(Renaming(self.sender.transmit(now)?, self.alias))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = self.sender.capabilities();
        capabilities.max_transmission_unit = ETHERNET_HEADER_LEN + usize::from(self.mtu);
        capabilities.segmentation = Default::default();
        capabilities
    }
}

struct Renaming<T>(T, Alias);

impl<T: phy::TxToken> phy::TxToken for Renaming<T> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.0.consume(len, |frame| {
            let result = fill(frame);
            if let Some((own, router)) = self.1
                && let Some(mut arp) = arp_in(frame)
                && arp.target_protocol_addr() == own.octets()
            {
                arp.set_target_protocol_addr(&router.octets());
            }
            result
        })
    }
}
