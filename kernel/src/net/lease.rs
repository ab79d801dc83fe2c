//! An interface's IPv4 settings, from the file or from DHCP.

use alloc::vec::Vec;
use core::net::Ipv4Addr;

use smoltcp::socket::dhcpv4;
use smoltcp::wire::Ipv4Cidr;

use crate::config::{self, Address, MTUS};

const SUBNET_MASK: u8 = 1;
const ROUTER: u8 = 3;
const INTERFACE_MTU: u8 = 26;
const CLASSLESS_ROUTES: u8 = 121;
/// smoltcp's table has one more place, for IPv6.
const MAX_ROUTES: usize = 15;
const RETRY: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(2);
/// The most that a server may send unless it is told of more.
const PACKET_SIZE: usize = 1500;
const EVERYWHERE: Ipv4Cidr = Ipv4Cidr::new(Ipv4Addr::UNSPECIFIED, 0);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lease {
    pub address: Option<Ipv4Cidr>,
    /// Each destination with its router.
    pub routes: Vec<(Ipv4Cidr, Ipv4Addr)>,
    pub mtu: Option<u16>,
}

pub(super) fn dhcp_socket() -> dhcpv4::Socket<'static> {
    let mut socket = dhcpv4::Socket::new();
    let mut retry = socket.get_retry_config();
    retry.discover_timeout = RETRY;
    socket.set_retry_config(retry);
    // RFC 3442 wants the routes before the router.
    socket.set_parameter_request_list(&[SUBNET_MASK, CLASSLESS_ROUTES, ROUTER, INTERFACE_MTU]);
    socket.set_receive_packet_buffer(alloc::vec![0; PACKET_SIZE].leak());
    socket
}

impl Lease {
    /// `None` if the address comes from DHCP.
    pub fn of_file(config: &config::Network) -> Option<Self> {
        let Address::Static { ip, prefix_len } = config.address else {
            return (config.address == Address::None).then(Self::default);
        };
        Some(Self {
            address: Some(Ipv4Cidr::new(ip, prefix_len)),
            routes: Vec::from_iter(config.gateway.map(|it| (EVERYWHERE, it))),
            mtu: None,
        })
    }

    pub fn of_dhcp(offer: &dhcpv4::Config<'_>) -> Self {
        let option = |kind| {
            let mut options = offer.packet.as_ref()?.options();
            options.find(|it| it.kind == kind).map(|it| it.data)
        };
        let mut routes = (option(CLASSLESS_ROUTES).and_then(classless_routes))
            .unwrap_or_else(|| Vec::from_iter(offer.router.map(|it| (EVERYWHERE, it))));
        let address = with_on_link_routes(offer.address, &routes);
        routes.retain(|&(_, router)| is_host(router));
        // The widest matter most.
        routes.sort_by_key(|(to, _)| to.prefix_len());
        routes.truncate(MAX_ROUTES);
        let mtu = option(INTERFACE_MTU).and_then(|it| it.try_into().ok());
        Self {
            address: Some(address).filter(|it| is_host(it.address())),
            routes,
            mtu: mtu.map(u16::from_be_bytes).filter(|it| MTUS.contains(it)),
        }
    }

    /// A router that is on the link but outside the subnet, as with a /32 address.
    pub fn outside_router(&self) -> Option<Ipv4Addr> {
        let subnet = self.address?;
        let mut routers = self.routes.iter().map(|&(_, router)| router);
        routers.find(|it| !subnet.contains_addr(it))
    }
}

/// A route without a router is on the link. smoltcp has no such routes, so the subnet widens to it.
fn with_on_link_routes(own: Ipv4Cidr, routes: &[(Ipv4Cidr, Ipv4Addr)]) -> Ipv4Cidr {
    let on_link = routes.iter().filter(|(_, router)| router.is_unspecified());
    let around = on_link.filter(|(to, _)| to.contains_addr(&own.address()));
    let prefix_len = around.fold(own.prefix_len(), |least, (to, _)| {
        least.min(to.prefix_len())
    });
    Ipv4Cidr::new(own.address(), prefix_len)
}

/// smoltcp panics on an address that is not a host's, and a DHCP server may offer any.
fn is_host(ip: Ipv4Addr) -> bool {
    !(ip.is_multicast() || ip.is_broadcast() || ip.is_unspecified())
}

/// RFC 3442: a prefix length, as many bytes of the destination as that needs, and the router.
fn classless_routes(mut bytes: &[u8]) -> Option<Vec<(Ipv4Cidr, Ipv4Addr)>> {
    let mut routes = Vec::new();
    while let Some(&prefix_len) = bytes.split_off_first() {
        let (given, mut to) = (bytes.split_off(..prefix_len.div_ceil(8).into())?, [0; 4]);
        to.get_mut(..given.len())?.copy_from_slice(given);
        let router: [u8; 4] = bytes.split_off(..4)?.try_into().ok()?;
        routes.push((Ipv4Cidr::new(to.into(), prefix_len), router.into()));
    }
    Some(routes)
}

#[test]
fn classless_routes_are_read_whole_or_not_at_all() {
    let bytes = [0, 10, 0, 0, 1, 9, 10, 128, 10, 0, 0, 2];
    let second = (
        Ipv4Cidr::new([10, 128, 0, 0].into(), 9),
        [10, 0, 0, 2].into(),
    );
    let both = [(EVERYWHERE, [10, 0, 0, 1].into()), second];
    assert_eq!(classless_routes(&bytes).unwrap(), both);
    assert_eq!(classless_routes(&bytes[..11]), None);
    assert_eq!(classless_routes(&[33, 1, 2, 3, 4, 5, 10, 0, 0, 1]), None);
}

#[test]
fn only_an_on_link_route_around_the_address_widens_its_subnet() {
    let own = Ipv4Cidr::new([10, 5, 0, 77].into(), 32);
    let (routed, elsewhere) = ([8, 10, 10, 5, 0, 1], [16, 10, 6, 0, 0, 0, 0]);
    let bytes = [&routed[..], &elsewhere, &[24, 10, 5, 0, 0, 0, 0, 0]].concat();
    let routes = classless_routes(&bytes).unwrap();
    assert_eq!(with_on_link_routes(own, &routes[..2]), own);
    assert_eq!(with_on_link_routes(own, &routes).prefix_len(), 24);
}
