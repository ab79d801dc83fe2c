//! Picks the erdma function and its network card.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use boot::erdma::{Bar0, Pair};
use boot::fatal;
use boot::pci::Function;
use boot::virtio::Net;

/// The pair with the MAC address `wanted`, or else the first.
pub fn find(functions: &mut Vec<Function>, wanted: Option<[u8; 6]>) -> (Bar0, Net) {
    let found = boot::erdma::find(functions);
    if found.pairs.is_empty() {
        match found.lone_adapters.first() {
            None => fatal("no erdma adapter: attach one, or enable the machine's RDMA interface"),
            Some(adapter) => fatal(format_args!(
                "no network card has the erdma adapter's MAC address {}: attach a virtio one that has",
                mac_text(adapter.mac())
            )),
        }
    }
    for Pair { adapter, card } in &found.pairs {
        let mac = mac_text(adapter.mac());
        log::info!(
            "erdma adapter {} and network card {} are {mac}",
            adapter.address(),
            card.address()
        );
    }
    let is_wanted = |pair: &Pair| wanted.is_none_or(|mac| mac == pair.adapter.mac());
    match found.pairs.into_iter().find(is_wanted) {
        Some(Pair { adapter, card }) => (adapter.into_machine(), card),
        None => {
            fatal("no erdma adapter has the address in network.mac: use one from the list above")
        }
    }
}

/// As `network.mac` takes it.
fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
