//! Picks the erdma function and its network card.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use boot::erdma::{Bar0, Pair};
use boot::fatal;
use boot::pci::Function;
use kernel::config::{Config, Transport};
use kernel::{Card, StartError};

use crate::cards::{self, AnyCard};

/// The pair with the configuration's MAC address, or else the first. Failing that, a card alone
/// will do for TCP. The machine's other cards come last.
#[cold]
#[inline(never)]
pub fn find(
    functions: &mut Vec<Function>,
    config: &Config,
) -> (Option<Bar0>, AnyCard, Vec<AnyCard>) {
    let mut found = boot::erdma::find(functions);
    for Pair { adapter, card } in &found.pairs {
        let mac = mac_text(adapter.mac());
        log::info!(
            "erdma adapter {} and network card {} are {mac}",
            adapter.address(),
            card.address()
        );
    }
    let mut others = Vec::from_iter(found.lone_cards.into_iter().map(AnyCard::Virtio));
    others.extend(cards::take_intel(functions));
    for card in &others {
        let mac = mac_text(card.mac());
        log::info!(
            "network card {} is {mac}, and has no adapter",
            card.address()
        );
    }
    let (has_pairs, has_cards) = (!found.pairs.is_empty(), !others.is_empty());
    // Management may have a VLAN of the data network's card, but not all of that card.
    let apart = (config.management_network()).filter(|it| it.vlan == config.network.vlan);
    let is_wanted = |mac| match config.network.mac {
        Some(wanted) => wanted == mac,
        None => apart.and_then(|it| it.mac) != Some(mac),
    };
    let pair = found
        .pairs
        .extract_if(.., |it| is_wanted(it.card.mac()))
        .next();
    others.extend(found.pairs.into_iter().map(|it| AnyCard::Virtio(it.card)));
    if let Some(pair) = pair {
        return (
            Some(pair.adapter.into_machine()),
            AnyCard::Virtio(pair.card),
            others,
        );
    }
    let card = others.extract_if(.., |it| is_wanted(it.mac())).next();
    if card.is_none() {
        crate::unknown::list_cards(functions, has_pairs || has_cards);
    }
    let has_tcp = config.ports.iter().any(|it| it.transport == Transport::Tcp);
    match (card, found.lone_adapters.first()) {
        (Some(card), _) if has_tcp => (None, card, others),
        _ if has_pairs => {
            fatal("no erdma adapter has the address in network.mac: use one from the list above")
        }
        _ if has_tcp && has_cards => {
            fatal("no network card has the address in network.mac: use one from the list above")
        }
        _ if has_tcp => fatal("no network card: attach a virtio one, or an Intel igb or e1000e"),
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
