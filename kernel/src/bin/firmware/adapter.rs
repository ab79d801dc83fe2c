//! Picks the erdma function and its network card.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use boot::erdma::{Bar0, Pair};
use boot::fatal;
use boot::pci::Function;
use boot::virtio::Net;
use kernel::StartError;
use kernel::config::{Config, Transport};

/// The pair with the configuration's MAC address, or else the first. Failing that, a card alone
/// will do for TCP.
pub fn find(functions: &mut Vec<Function>, config: &Config) -> (Option<Bar0>, Net) {
    let found = boot::erdma::find(functions);
    for Pair { adapter, card } in &found.pairs {
        let mac = mac_text(adapter.mac());
        log::info!(
            "erdma adapter {} and network card {} are {mac}",
            adapter.address(),
            card.address()
        );
    }
    let is_wanted = |mac| config.network.mac.is_none_or(|wanted| wanted == mac);
    let has_pairs = !found.pairs.is_empty();
    if let Some(pair) = (found.pairs.into_iter()).find(|it| is_wanted(it.adapter.mac())) {
        return (Some(pair.adapter.into_machine()), pair.card);
    }
    for card in &found.lone_cards {
        let mac = mac_text(card.mac());
        log::info!(
            "network card {} is {mac}, and has no adapter",
            card.address()
        );
    }
    let has_cards = !found.lone_cards.is_empty();
    let card = found.lone_cards.into_iter().find(|it| is_wanted(it.mac()));
    if card.is_none() {
        crate::unknown::list_cards(functions);
    }
    let has_tcp = config.ports.iter().any(|it| it.transport == Transport::Tcp);
    match (card, found.lone_adapters.first()) {
        (Some(card), _) if has_tcp => (None, card),
        _ if has_pairs => {
            fatal("no erdma adapter has the address in network.mac: use one from the list above")
        }
        _ if has_tcp && has_cards => {
            fatal("no network card has the address in network.mac: use one from the list above")
        }
        _ if has_tcp => fatal("no network card: attach a virtio one"),
        (_, Some(adapter)) => fatal(format_args!(
            "no network card has the erdma adapter's MAC address {}: attach a virtio one that has",
            mac_text(adapter.mac())
        )),
        (_, None) => fatal(StartError::NoAdapter),
    }
}

/// As `network.mac` takes it.
fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
