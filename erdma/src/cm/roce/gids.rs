//! Keeps the adapter's GID table equal to the interface's addresses.

use crate::address::AddressBook;
use crate::{Address, AddressHandle, Pd, Pending, Result};
use alloc::{vec, vec::Vec};
use core::net::Ipv4Addr;
use smoltcp::iface::Interface;
use smoltcp::wire::IpAddress;

pub(super) struct Gids {
    book: AddressBook,
    pd: Pd,
    /// What the adapter's table is known to hold.
    entries: Vec<Option<Ipv4Addr>>,
    changing: Option<(usize, Option<Ipv4Addr>, Pending<()>)>,
}

impl Gids {
    pub fn new(book: AddressBook, pd: Pd) -> Self {
        let entries = vec![None; smoltcp::config::IFACE_MAX_ADDR_COUNT.min(book.gids.into())];
        Self {
            book,
            pd,
            entries,
            changing: None,
        }
    }

    /// The first entry that differs from the interface's address in that place, and its next value.
    fn next_change(&self, interface: &Interface) -> Option<(usize, Option<Ipv4Addr>)> {
        let mut wanted = (interface.ip_addrs().iter()).filter_map(|cidr| ipv4(cidr.address()));
        self.entries.iter().enumerate().find_map(|(index, &held)| {
            let wanted = wanted.next();
            // An entry is emptied before it is filled again.
            (held != wanted).then_some((index, wanted.filter(|_| held.is_none())))
        })
    }

    pub fn is_behind(&self, interface: &Interface) -> bool {
        self.changing.is_some() || self.next_change(interface).is_some()
    }

    pub fn follow(&mut self, interface: &Interface) -> Result<()> {
        if let Some((index, ip, pending)) = &mut self.changing {
            if pending.poll().transpose()?.is_none() {
                return Ok(());
            }
            self.entries[*index] = *ip;
        }
        self.changing = self.next_change(interface).map(|(index, ip)| {
            let pending = self.book.set_gid(index as u16, ip.map(Into::into));
            (index, ip, pending)
        });
        Ok(())
    }

    pub fn create_handle(&self, address: &Address) -> Pending<AddressHandle> {
        self.book.create_handle(&self.pd, address)
    }

    /// No entry is used while one changes, as the adapter may have dropped it already.
    pub fn index_of(&self, ip: Ipv4Addr) -> Option<u16> {
        let index = self.entries.iter().position(|&held| held == Some(ip))?;
        self.changing.is_none().then_some(index as u16)
    }
}

/// Leaves the table empty for the next manager.
impl Drop for Gids {
    fn drop(&mut self) {
        let changing = self.changing.as_ref().map(|(index, ..)| *index);
        for (index, entry) in self.entries.iter().enumerate() {
            if entry.is_some() || changing == Some(index) {
                drop(self.book.set_gid(index as u16, None));
            }
        }
    }
}

/// Another crate may turn smoltcp's IPv6 on.
pub(super) fn ipv4(address: IpAddress) -> Option<Ipv4Addr> {
    match address.into() {
        core::net::IpAddr::V4(address) => Some(address),
        core::net::IpAddr::V6(_) => None,
    }
}
