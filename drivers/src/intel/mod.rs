//! Intel's gigabit network cards of the `igb` and `e1000e` families, polled.
//!
//! Sections are those of the data sheets of the 82576, for `igb`, and of the 82574, for `e1000e`.
//! The two have the same rings and nearly the same registers. They differ in how a queue is
//! enabled, how the PHY is claimed, and how a descriptor asks for an offload.

#[cfg(any(test, feature = "fuzz"))]
mod fake;
mod models;
mod offload;
mod phy;
mod port;
mod receive;
mod registers;
mod ring;
mod segment;
mod start;
#[cfg(test)]
mod tests;
mod transmit;

use alloc::vec::Vec;
use core::fmt;
use core::num::NonZeroUsize;

use dma::Registers;
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::ETHERNET_HEADER_LEN;

#[cfg(feature = "fuzz")]
pub use self::fake::fuzz_receive;
pub use self::models::Model;
pub use self::port::Port;
pub use self::receive::ReceiveToken;
use self::receive::Receiver;
use self::registers::{STATUS, STATUS_LU};
pub use self::transmit::TransmitToken;
use self::transmit::Transmitter;

const DEFAULT_MTU: usize = 1500;

/// Random bytes, so that no host can choose which core gets its connections.
pub type RssKey = [u8; 40];

/// Why a card cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// It did not take this step in time.
    TimedOut(&'static str),
    /// Its own memory gives it no address.
    NoMac,
    /// There are no frames for its rings.
    OutOfMemory,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TimedOut(step) => {
                write!(f, "the card did not {step}; turn the machine off and on")
            }
            Self::NoMac => f.write_str("the card has no MAC address; program its EEPROM"),
            Self::OutOfMemory => {
                f.write_str("out of memory for the card's queues; give the machine more memory")
            }
        }
    }
}

/// One queue pair of a port, as a [`smoltcp::phy::Device`]. Dropping it stops the whole port.
pub struct Card<M: Registers> {
    receive: Receiver<M>,
    transmit: Transmitter<M>,
    is_tuned: bool,
}

impl<M: Registers> Card<M> {
    /// Starts the port anew for speed, and gives up to `pairs` queue pairs, and at least one. Each
    /// can move to a core of its own, and any frame may arrive on any of them.
    ///
    /// They take care of TCP's checksums and segmentation. Frames leave only at
    /// [`flush`](Self::flush).
    ///
    /// # Panics
    ///
    /// If it has been tuned already, since its siblings would then drive the new rings.
    pub fn tune(self, pairs: usize, key: &RssKey) -> Result<Vec<Self>, Error> {
        assert!(!self.is_tuned, "a card is tuned once");
        let Port { machine, model, .. } = self.port().share();
        drop(self);
        Port::reset(machine, model)?.start_pairs(pairs, Some(key))
    }

    fn port(&self) -> &Port<M> {
        &self.receive.ring.port
    }

    /// The port's permanent MAC address.
    pub fn mac(&self) -> [u8; 6] {
        self.port().mac
    }

    /// The largest IP packet that it can carry. It is always ready for that.
    pub fn largest_mtu(&self) -> u16 {
        self.port().family().largest_mtu()
    }

    /// Whether the link is up. It reads a register.
    pub fn link_is_up(&self) -> bool {
        // A function that has left the bus reads as all ones.
        let status = self.port().read(STATUS);
        status != u32::MAX && status & STATUS_LU != 0
    }

    /// Whether a frame has arrived. It reads one word of RAM, and no register.
    #[inline]
    pub fn frame_waiting(&self) -> bool {
        self.receive.frame_waiting()
    }

    /// Tells the card of the frames and the buffers since the last call, with at most one register
    /// write for each.
    #[inline]
    pub fn flush(&mut self) {
        self.transmit.ring.announce();
        self.receive.ring.announce();
    }
}

impl<M: Registers> Device for Card<M> {
    type RxToken<'a> = ReceiveToken<'a, M>;
    type TxToken<'a> = TransmitToken<'a, M>;

    #[inline]
    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        let answer = self.transmit.token()?;
        Some((self.receive.token()?, answer))
    }

    #[inline]
    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        self.transmit.token()
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = ETHERNET_HEADER_LEN + DEFAULT_MTU;
        if self.is_tuned {
            capabilities.checksum.tcp = Checksum::None;
            // The card could segment IPv6 too, but smoltcp 0.14 drops its long packets.
            capabilities.segmentation.tcpv4 = NonZeroUsize::new(u16::MAX.into());
        }
        capabilities
    }
}
