//! The machine's network cards, of every kind. They are one type, so that the appliance is compiled once.

use alloc::vec::Vec;
use core::fmt::Display;

use boot::erdma::Bar0;
use boot::pci::{Address, Function};
use boot::virtio::Net;
use boot::{fatal, random};
use drivers::intel::{self, Model, Port};
use kernel::Card;
use smoltcp::phy::{Device, DeviceCapabilities, PacketMeta, RxToken, TxToken};
use smoltcp::time::Instant;

/// A card of either kind, or one of its tokens.
pub enum Any<V, I> {
    Virtio(V),
    Intel(I),
}

pub type AnyCard = Any<Net, IntelCard>;

pub struct IntelCard {
    card: intel::Card<Bar0>,
    address: Address,
}

/// Takes every Intel card that has a driver out of `functions`, and starts it. One that fails is logged.
pub fn take_intel(functions: &mut Vec<Function>) -> impl Iterator<Item = AnyCard> {
    let cards = functions.extract_if(.., |it| Model::of(it.ids()).is_some());
    cards.filter_map(start_intel).map(Any::Intel)
}

#[cold]
#[inline(never)]
fn start_intel(mut function: Function) -> Option<IntelCard> {
    let (address, model) = (function.address(), Model::of(function.ids())?);
    let warn = |error: &dyn Display| log::warn!("network card {address}: {error}");
    log::info!("network card {address} is an Intel {}", model.name);
    #[expect(unsafe_code, reason = "vouches for the kind of the function")]
    // SAFETY: it is a function of that model, and only the model's driver gets it.
    let machine = unsafe { Bar0::cut_off(&mut function) };
    let port = Port::reset(machine.inspect_err(|error| warn(error)).ok()?, model);
    let card = port.and_then(|port| {
        function.enable_bus_mastering();
        port.start()
    });
    let card = card.inspect_err(|error| warn(error)).ok()?;
    Some(IntelCard { card, address })
}

impl AnyCard {
    pub fn address(&self) -> Address {
        match self {
            Self::Virtio(card) => card.address(),
            Self::Intel(it) => it.address,
        }
    }

    /// Turns its offloads on, and gives it with its further queue pairs, up to `pairs` in all.
    #[cold]
    #[inline(never)]
    pub fn tune(self, pairs: usize) -> (Self, Vec<Self>) {
        let address = self.address();
        let fail =
            |error: &dyn Display| -> ! { fatal(format_args!("network card {address}: {error}")) };
        match self {
            Self::Virtio(card) => {
                let (first, others) = card.tune(pairs).unwrap_or_else(|error| fail(&error));
                (
                    Self::Virtio(first),
                    others.into_iter().map(Self::Virtio).collect(),
                )
            }
            Self::Intel(IntelCard { card, .. }) => {
                let mut key = [0; _];
                random::fill(&mut key);
                let all = card.tune(pairs, &key).unwrap_or_else(|error| fail(&error));
                let (pairs, rss) = (all.len(), if all.len() > 1 { ", RSS" } else { "" });
                log::info!(
                    "network card {address}: {pairs} queue pairs{rss}, checksums, segmentation"
                );
                let wrap = |card| Self::Intel(IntelCard { card, address });
                let mut others = Vec::from_iter(all.into_iter().map(wrap));
                (others.remove(0), others)
            }
        }
    }
}

/// Evaluates the same expression for a card of either kind.
macro_rules! either {
    ($any:expr, $card:ident => $expression:expr) => {
        match $any {
            Any::Virtio($card) => $expression,
            Any::Intel(IntelCard { card: $card, .. }) => $expression,
        }
    };
}

impl Card for AnyCard {
    fn mac(&self) -> [u8; 6] {
        either!(self, card => card.mac())
    }

    fn link_is_up(&self) -> bool {
        either!(self, card => card.link_is_up())
    }

    #[inline]
    fn frame_waiting(&self) -> bool {
        either!(self, card => card.frame_waiting())
    }

    fn allow_mtu(&mut self, mtu: u16) -> u16 {
        match self {
            Self::Virtio(card) => card.allow_mtu(mtu),
            Self::Intel(it) => mtu.min(it.card.largest_mtu()),
        }
    }

    #[inline]
    fn flush(&mut self) {
        either!(self, card => card.flush());
    }
}

impl Device for AnyCard {
    type RxToken<'a> = Any<<Net as Device>::RxToken<'a>, intel::ReceiveToken<'a, Bar0>>;
    type TxToken<'a> = Any<<Net as Device>::TxToken<'a>, intel::TransmitToken<'a, Bar0>>;

    #[inline]
    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        match self {
            Self::Virtio(card) => {
                (card.receive(now)).map(|it| (Any::Virtio(it.0), Any::Virtio(it.1)))
            }
            Self::Intel(it) => {
                (it.card.receive(now)).map(|it| (Any::Intel(it.0), Any::Intel(it.1)))
            }
        }
    }

    #[inline]
    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        match self {
            Self::Virtio(card) => card.transmit(now).map(Any::Virtio),
            Self::Intel(it) => it.card.transmit(now).map(Any::Intel),
        }
    }

    fn capabilities(&self) -> DeviceCapabilities {
        either!(self, card => card.capabilities())
    }
}

impl<V: RxToken, I: RxToken> RxToken for Any<V, I> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        match self {
            Self::Virtio(token) => token.consume(read),
            Self::Intel(token) => token.consume(read),
        }
    }
}

impl<V: TxToken, I: TxToken> TxToken for Any<V, I> {
    #[inline]
    fn set_meta(&mut self, meta: PacketMeta) {
        match self {
            Self::Virtio(token) => token.set_meta(meta),
            Self::Intel(token) => token.set_meta(meta),
        }
    }

    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        match self {
            Self::Virtio(token) => token.consume(length, write),
            Self::Intel(token) => token.consume(length, write),
        }
    }
}
