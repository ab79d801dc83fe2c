//! Addresses in RoCEv2 mode: the adapter's own, and handles on those of its peers.

use crate::abi::command::RdmaOpcode;
use crate::abi::roce::{AddressVector, AhCommand, Flow, GidSlot, SetGid};
use crate::lifecycle::{Command, Context, Numbers, Object, Sealed};
use crate::{Device, Error, Info, Machine, Pd, Pending, Resource, Result};
use alloc::sync::Arc;
use core::net::{IpAddr, Ipv6Addr};

/// RoCEv2 takes its UDP source ports from here up.
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// Where packets go, in RoCEv2 mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The entry of the GID table that they come from. See [`Device::set_gid`].
    pub gid_index: u16,
    /// The peer.
    pub ip: IpAddr,
    /// The next hop: the peer, or a router.
    pub mac: [u8; 6],
    /// The IP header's traffic class. Default: 0.
    pub traffic_class: u8,
    /// The IP header's hop limit. Default: 64.
    pub hop_limit: u8,
}

impl Address {
    /// An address with the default traffic class and hop limit.
    pub const fn new(gid_index: u16, ip: IpAddr, mac: [u8; 6]) -> Self {
        Self {
            gid_index,
            ip,
            mac,
            traffic_class: 0,
            hop_limit: 64,
        }
    }

    /// `flow` picks the UDP source port, by which switches spread traffic over their links.
    pub(crate) fn encode(&self, flow: u32) -> AddressVector {
        AddressVector {
            flow: Flow::new().with_ipv6(is_ipv6(self.ip)),
            traffic_class: self.traffic_class,
            hop_limit: self.hop_limit,
            source_port: FIRST_SOURCE_PORT | flow as u16,
            gid_index: self.gid_index,
            mac: self.mac,
            gid: gid(self.ip).octets(),
            ..AddressVector::default()
        }
    }
}

fn gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

fn is_ipv6(ip: IpAddr) -> bool {
    ip.to_canonical().is_ipv6()
}

/// An [`Address`] that the adapter holds, for [`Request::send_to`](crate::Request::send_to).
///
/// A clone is the same handle. Keep one until its requests have completed, or they may fail.
#[derive(Clone)]
pub struct AddressHandle {
    pub(crate) number: u32,
    object: Arc<Object>,
}

impl Sealed for AddressHandle {
    fn object(&self) -> &Object {
        &self.object
    }
}

impl Resource for AddressHandle {}

/// The part of a device that the connection manager keeps.
#[derive(Clone)]
pub(crate) struct AddressBook {
    context: Arc<Context>,
    pub numbers: Numbers,
    /// Zero in iWARP mode.
    pub gids: u16,
}

impl AddressBook {
    pub fn new(context: &Arc<Context>, info: &Info) -> Self {
        Self {
            context: context.clone(),
            numbers: Numbers::new("address handles", info.max_address_handles),
            gids: info.max_gids,
        }
    }

    fn check_index(&self, index: u16) -> Result<()> {
        match self.gids {
            0 => Err(Error::Unsupported("GIDs in iWARP mode")),
            gids if index >= gids => Err(Error::Invalid("the GID table has no such entry")),
            _ => Ok(()),
        }
    }

    pub fn set_gid(&self, index: u16, ip: Option<IpAddr>) -> Pending<()> {
        let slot = GidSlot::new().with_index(index).with_delete(ip.is_none());
        let body = SetGid {
            slot: slot.with_ipv6(ip.is_some_and(is_ipv6)),
            gid: ip.map_or(Ipv6Addr::UNSPECIFIED, gid).octets(),
        };
        Pending::start(|| {
            self.check_index(index)?;
            let command = Command::rdma(RdmaOpcode::SetGid, body);
            Ok(self.context.request(command, (), |_| Ok(())))
        })
    }

    pub fn create_handle(&self, pd: &Pd, address: &Address) -> Pending<AddressHandle> {
        Pending::start(|| {
            self.check_index(address.gid_index)?;
            let taken = self.numbers.take()?;
            let number = taken.value;
            let body = AhCommand {
                pd: pd.number(),
                number,
                address: address.encode(number),
            };
            let destroy = Command::rdma(RdmaOpcode::DestroyAh, body);
            let object = Object::new(&self.context, destroy, (taken, pd.clone()));
            let create = Command::rdma(RdmaOpcode::CreateAh, body);
            Ok(object.create(create, move |object, _| AddressHandle { number, object }))
        })
    }
}

impl<M: Machine> Device<M> {
    /// Fills an empty entry of the GID table with an address of this machine, or empties one.
    ///
    /// RoCEv2 mode only. A [`cm::Manager`](crate::cm::Manager) does this for its interface.
    pub fn set_gid(&self, index: u16, ip: Option<IpAddr>) -> Pending<()> {
        self.address_book.set_gid(index, ip)
    }

    /// Gives the adapter an address for the datagram QPs of `pd`. RoCEv2 mode only.
    pub fn create_address_handle(&self, pd: &Pd, address: &Address) -> Pending<AddressHandle> {
        Pending::start(|| {
            self.check_own(&pd.context)?;
            Ok(self.address_book.create_handle(pd, address))
        })
    }
}
