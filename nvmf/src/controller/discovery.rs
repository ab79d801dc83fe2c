//! The discovery log: where a host can connect (NVMe over Fabrics 1.1, section 5.3).

use alloc::string::ToString;
use alloc::vec::Vec;
use core::net::SocketAddr;

use super::Target;
use super::events::Topic;
use super::logs::Window;
use super::record::Record;
use super::state::Host;
use crate::wire::{Command, ConnectData, DISCOVERY_NQN, Status};
use crate::{Addresses, Catalog, MAX_QUEUE_DEPTH, Port, Transport};

/// The size of the header, and of each entry.
const RECORD_SIZE: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Referral = 1,
    Subsystem = 2,
    ThisService = 3,
}

#[derive(PartialEq)]
struct Entry<'a> {
    kind: Kind,
    nqn: &'a str,
    port_id: u16,
    transport: Transport,
    address: SocketAddr,
    tls: bool,
}

impl Entry<'_> {
    fn record(&self) -> Vec<u8> {
        const SAME_LOG_ON_EVERY_PORT: u16 = 1;
        const PERSISTENT_CONNECTIONS: u16 = 1 << 1;
        let flags = match self.kind {
            Kind::ThisService => SAME_LOG_ON_EVERY_PORT | PERSISTENT_CONNECTIONS,
            Kind::Referral | Kind::Subsystem => 0,
        };
        // For RDMA: reliable connected; no provider named, as erdma is not IETF iWARP; and
        // IP-based connection management. For TCP: TLS 1.3, or no security.
        let (transport, subtype) = match self.transport {
            Transport::Rdma => (1, [1, 1, 1]),
            Transport::Tcp => (3, [2 * u8::from(self.tls), 0, 0]),
        };
        Record::new(RECORD_SIZE)
            .u8(0, transport) // TRTYPE
            .u8(1, 1 + u8::from(self.address.is_ipv6())) // ADRFAM
            .u8(2, self.kind as u8) // SUBTYPE
            .u8(3, 1 << 2 | u8::from(self.tls)) // TREQ: optional flow control, and required TLS
            .u16(4, self.port_id) // PORTID
            .u16(6, ConnectData::ANY_CONTROLLER) // CNTLID
            .u16(8, MAX_QUEUE_DEPTH) // ASQSZ
            .u16(10, flags) // EFLAGS
            .text(32, 32, &self.address.port().to_string()) // TRSVCID
            .nqn(256, self.nqn) // SUBNQN
            .text(512, 256, &self.address.ip().to_string()) // TRADDR
            .bytes(768, &subtype) // TSAS
            .finish()
    }
}

fn entries<'a>(
    catalog: &'a Catalog,
    own: Addresses,
    host: &'a Host,
) -> impl Iterator<Item = Entry<'a>> {
    // A host is told of TCP in the family that it asks in, or `connect-all` would connect twice.
    let address = move |port: &Port| match port.transport {
        Transport::Tcp => own.like(host.address),
        Transport::Rdma => own.v4.map(Into::into),
    };
    let on_ports = move |kind, nqn: &'a str| {
        // A host gains nothing from hearing of one more way to this same log.
        let is_listed = move |(port, _): &(&Port, u16)| match kind {
            Kind::Subsystem => port.serves(nqn),
            _ => !port.is_for_discovery(),
        };
        let ports = catalog.ports.iter().zip(1..).filter(is_listed);
        ports.filter_map(move |(port, port_id)| {
            Some(Entry {
                kind,
                nqn,
                port_id,
                transport: port.transport,
                address: SocketAddr::new(address(port)?, port.service),
                tls: port.tls,
            })
        })
    };
    let subsystems = catalog
        .subsystems
        .iter()
        .filter(|subsystem| subsystem.admits(&host.nqn))
        .flat_map(move |subsystem| on_ports(Kind::Subsystem, &subsystem.nqn));
    let referrals = catalog.referrals.iter().map(|&(transport, address)| Entry {
        kind: Kind::Referral,
        nqn: DISCOVERY_NQN,
        port_id: 0,
        transport,
        address,
        tls: false,
    });
    on_ports(Kind::ThisService, DISCOVERY_NQN)
        .chain(subsystems)
        .chain(referrals)
}

impl Target {
    /// Sets the addresses that discovery gives out, and tells the hosts that asked to know.
    pub fn set_addresses(&mut self, addresses: Addresses) {
        if core::mem::replace(&mut self.addresses, addresses) != addresses {
            self.discovery_generation += 1;
            for key in self.controllers_in(None, |_| true) {
                self.announce(key, Topic::Discovery);
            }
        }
    }

    /// Tells the hosts whose log differs from what the `old` catalog gave them.
    pub(super) fn announce_discovery_changes(&mut self, old: &Catalog) {
        fn listing(catalog: &Catalog) -> impl Iterator<Item = impl PartialEq> {
            (catalog.subsystems.iter()).map(|it| (&it.nqn, &it.allowed_hosts))
        }
        let new = &self.catalog;
        if (&old.ports, &old.referrals) == (&new.ports, &new.referrals)
            && listing(old).eq(listing(new))
        {
            return;
        }
        self.discovery_generation += 1;
        let differs = |host: &Host| {
            let [old, new] = [old, &self.catalog].map(|it| entries(it, self.addresses, host));
            old.ne(new)
        };
        for key in self.controllers_in(None, |it| differs(&it.host)) {
            self.announce(key, Topic::Discovery);
        }
    }

    pub(super) fn discovery_log(&self, host: &Host, command: &Command) -> Result<Vec<u8>, Status> {
        let entries = || entries(&self.catalog, self.addresses, host);
        let count = entries().count() as u64;
        let mut window = Window::of(command, (count + 1) * RECORD_SIZE as u64)?;
        let end = window.end();
        let positions = (RECORD_SIZE as u64..end).step_by(RECORD_SIZE);
        for (position, entry) in positions.zip(entries()) {
            window.place(position, RECORD_SIZE, || entry.record());
        }
        window.place(0, RECORD_SIZE, || {
            Record::new(RECORD_SIZE)
                .u64(0, self.discovery_generation)
                .u64(8, count)
                .finish()
        });
        Ok(window.into_bytes())
    }
}
