//! virtio-net (virtio 1.2, section 5.1).

mod header;
mod receive;
mod steering;
mod transmit;

use alloc::vec::Vec;
use core::num::NonZeroUsize;

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::{DeviceType, Error, Queue, Transport};
use crate::memory::{FRAME_SIZE, Frames};
use crate::pci::{Address, Function};
pub use receive::ReceiveToken;
use receive::Receiver;
pub use transmit::TransmitToken;
use transmit::Transmitter;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    struct Features: u64 {
        const CSUM = 1 << 0;
        const GUEST_CSUM = 1 << 1;
        const MTU = 1 << 3;
        const MAC = 1 << 5;
        const GUEST_TSO = 0b11 << 7;
        const HOST_TSO = 0b11 << 11;
        /// Alibaba's own driver for its card refuses to work without this.
        const MRG_RXBUF = 1 << 15;
        const STATUS = 1 << 16;
        const CTRL_VQ = 1 << 17;
        const MQ = 1 << 22;
        const ANY_LAYOUT = 1 << 27;
        const RSS = 1 << 60;
    }
}

impl Features {
    fn of(transport: &Transport) -> Self {
        Self::from_bits_truncate(transport.features())
    }
}

/// What a card has until it is tuned.
const PLAIN: Features = (Features::MTU.union(Features::MAC))
    .union(Features::MRG_RXBUF)
    .union(Features::STATUS)
    .union(Features::ANY_LAYOUT);

const CONFIG_MAC: usize = 0;
const CONFIG_STATUS: usize = 6;
const CONFIG_MTU: usize = 10;
const STATUS_LINK_UP: u16 = 1;

const CACHE_LINE: usize = 64;
const ETHERNET_HEADER_SIZE: usize = 14;
const VLAN_TAG_SIZE: usize = 4;
const DEFAULT_MTU: u16 = 1500;
const LEAST_MTU: u16 = 68;
/// The longest frame that there can be, with or without segmentation.
const LONGEST_FRAME: usize = frame_size(u16::MAX);

const fn frame_size(mtu: u16) -> usize {
    ETHERNET_HEADER_SIZE + VLAN_TAG_SIZE + mtu as usize
}

/// A virtio network card, as a [`smoltcp::phy::Device`]. Dropping it stops the card.
///
/// ```no_run
/// use boot::smoltcp::iface::{Config, Interface};
/// use boot::smoltcp::wire::EthernetAddress;
///
/// # fn run(mut system: boot::System) {
/// let mut card = boot::virtio::Net::take_all(&mut system.pci).remove(0);
/// let config = Config::new(EthernetAddress(card.mac()).into());
/// let interface = Interface::new(config, &mut card, boot::clock::instant());
/// # }
/// ```
#[derive(Debug)]
pub struct Net {
    /// Only the first of a card's queue pairs has these two.
    transport: Option<Transport>,
    control: Option<Shared>,
    address: Address,
    features: Features,
    mac: [u8; 6],
    mtu: u16,
    receive: Receiver,
    transmit: Transmitter,
}

impl Net {
    /// Takes every network card out of `functions` and starts it. One that fails is logged.
    pub fn take_all(functions: &mut Vec<Function>) -> Vec<Self> {
        let start = |function: Function| {
            let address = function.address();
            let card = Self::new(function);
            card.inspect_err(|error| log::warn!("network card {address}: {error}"))
        };
        let cards = functions.extract_if(.., |function| is_card(function));
        cards.flat_map(start).collect()
    }

    /// Starts the card.
    pub fn new(function: Function) -> Result<Self, Error> {
        if !is_card(&function) {
            return Err(Error::WrongDevice);
        }
        let mut transport = Transport::new(function, PLAIN.bits())?;
        let mut card = Self::start(&mut transport, 1, false)?.remove(0);
        card.transport = Some(transport);
        Ok(card)
    }

    /// Starts the card anew for speed, and gives it with its further queue pairs, up to `pairs` in
    /// all. Each can move to a core of its own, and any frame may arrive on any of them. Keep them
    /// all, since dropping one stops the card, and tune none of them again.
    ///
    /// They have the TCP offloads that the card offers, as their `capabilities` show. Frames leave
    /// only at [`flush`](Self::flush). A card that refuses is left with one pair and no offload.
    pub fn tune(self, pairs: usize) -> Result<(Self, Vec<Self>), Error> {
        let (mut transport, wanted) = match self.features.contains(Features::MRG_RXBUF) {
            true => (self.stop()?, Features::all()),
            false => (self.stop()?, PLAIN | Features::CSUM | Features::GUEST_CSUM),
        };
        let mut start = |wanted: Features| {
            transport.renegotiate(wanted.bits())?;
            Self::start(&mut transport, pairs, true)
        };
        let mut others = start(wanted).or_else(|error| {
            log::warn!("a network card has one queue pair and no offloads: {error}");
            start(PLAIN)
        })?;
        let mut first = others.remove(0);
        first.transport = Some(transport);
        let (address, pairs) = (first.address, 1 + others.len());
        let names = [
            (Features::RSS, ", RSS"),
            (Features::CSUM, ", checksums"),
            (Features::HOST_TSO, ", segmentation"),
            (Features::GUEST_TSO, ", large receives"),
        ];
        let offloads = names.iter().filter(|it| first.features.contains(it.0));
        let offloads = alloc::string::String::from_iter(offloads.map(|it| it.1));
        log::info!("network card {address}: {pairs} queue pairs{offloads}");
        Ok((first, others))
    }

    fn stop(self) -> Result<Transport, Error> {
        self.transport.ok_or(Error::WrongDevice)
    }

    /// Gives at least one queue pair.
    fn start(transport: &mut Transport, pairs: usize, is_tuned: bool) -> Result<Vec<Self>, Error> {
        let features = Features::of(transport);
        if !features.contains(Features::MAC) {
            return Err(Error::Features);
        }
        let mtu = (features.contains(Features::MTU))
            .then(|| u16::from_le_bytes(transport.config(CONFIG_MTU)))
            .filter(|&mtu| mtu >= LEAST_MTU)
            .unwrap_or(DEFAULT_MTU);
        let offered = steering::pairs(transport, features);
        let pair = |index: u16| -> Result<Self, Error> {
            Ok(Self {
                receive: Receiver::new(transport, 2 * index, mtu, is_tuned)?,
                transmit: Transmitter::new(transport, 2 * index + 1, mtu, is_tuned)?,
                transport: None,
                control: None,
                address: transport.address(),
                mac: transport.config(CONFIG_MAC),
                features,
                mtu,
            })
        };
        let mut all = ((0..offered).take(pairs.max(1)).map(pair)).collect::<Result<Vec<_>, _>>()?;
        let control = steering::control_queue(transport, features)?;
        transport.start();
        all.iter_mut().for_each(|it| it.receive.offer_all());
        if let Some(mut control) = control {
            steering::spread(transport, features, &mut control, all.len() as u16)?;
            all[0].control = Some(control);
        }
        Ok(all)
    }

    /// The function's address.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The card's permanent MAC address.
    pub fn mac(&self) -> [u8; 6] {
        self.mac
    }

    /// The largest IP packet that the link carries, in bytes.
    pub fn mtu(&self) -> u16 {
        self.mtu
    }

    /// Makes the buffers large enough for IP packets of `mtu` bytes. It gives that, or a smaller
    /// size if the card names its own MTU or memory is short. Frames on their way may be lost.
    pub fn allow_mtu(&mut self, mtu: u16) -> u16 {
        let may_grow = mtu > self.mtu && !self.features.contains(Features::MTU);
        if may_grow && (self.features.contains(Features::MRG_RXBUF) || self.grow(mtu).is_some()) {
            self.transmit.allow(frame_size(mtu));
            self.mtu = mtu;
        }
        mtu.min(self.mtu)
    }

    /// A card that cannot merge buffers needs larger ones, and has one queue pair.
    fn grow(&mut self, mtu: u16) -> Option<()> {
        let (transport, buffers) = (self.transport.as_mut()?, self.receive.buffers_for(mtu)?);
        transport.reset().ok()?;
        // SAFETY: the device has just been reset, and these are all its queues.
        let restarted = unsafe {
            self.receive.replace(buffers);
            self.transmit.clear();
            transport.restart()
        };
        (restarted.inspect_err(|error| log::error!("network card {}: {error}", self.address)))
            .ok()?;
        self.receive.offer_all();
        Some(())
    }

    /// Whether the link is up. It reads a register, and only the first queue pair can tell.
    pub fn link_is_up(&self) -> bool {
        let teller = (self.transport.as_ref()).filter(|_| self.features.contains(Features::STATUS));
        teller.is_none_or(|it| u16::from_le_bytes(it.config(CONFIG_STATUS)) & STATUS_LINK_UP != 0)
    }

    /// Whether a frame has arrived. It reads one word of RAM, and no register.
    #[inline]
    pub fn frame_waiting(&self) -> bool {
        self.receive.shared.queue.has_used()
    }

    /// Tells a card that has been [tuned](Self::tune) of the frames and the buffers since the last
    /// call, with at most one notification for each.
    #[inline]
    pub fn flush(&mut self) {
        self.transmit.shared.queue.notify();
        self.receive.shared.queue.notify();
    }
}

fn is_card(function: &Function) -> bool {
    super::device_type(function) == Some(DeviceType::Network)
}

impl phy::Device for Net {
    type RxToken<'a> = ReceiveToken<'a>;
    type TxToken<'a> = TransmitToken<'a>;

    fn receive(&mut self, _: Instant) -> Option<(ReceiveToken<'_>, TransmitToken<'_>)> {
        let answer = (self.frame_waiting()).then(|| self.transmit.token())??;
        Some((self.receive.token()?, answer))
    }

    fn transmit(&mut self, _: Instant) -> Option<TransmitToken<'_>> {
        self.transmit.token()
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let has = |feature| self.features.contains(feature);
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = ETHERNET_HEADER_SIZE + usize::from(self.mtu);
        capabilities.checksum.tcp = match (has(Features::GUEST_CSUM), has(Features::CSUM)) {
            (true, true) => Checksum::None,
            (true, false) => Checksum::Tx,
            (false, true) => Checksum::Rx,
            (false, false) => Checksum::Both,
        };
        let segments = has(Features::HOST_TSO | Features::CSUM);
        // Not for IPv6, since smoltcp 0.14 makes such a long packet and then drops it.
        capabilities.segmentation.tcpv4 = NonZeroUsize::new(u16::MAX.into()).filter(|_| segments);
        capabilities
    }
}

/// A queue, and the memory that its requests lend to the device.
#[derive(Debug)]
struct Shared {
    queue: Queue,
    memory: Frames,
}

impl Shared {
    fn new(queue: Queue, bytes: usize) -> Result<Self, Error> {
        let memory = Frames::zeroed(bytes.div_ceil(FRAME_SIZE)).ok_or(Error::OutOfMemory)?;
        Ok(Self { queue, memory })
    }

    /// # Safety
    ///
    /// These bytes lie in the memory, and the device holds none of them.
    #[inline]
    unsafe fn bytes(&mut self, offset: usize, length: usize) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { core::slice::from_raw_parts_mut(self.memory.start().add(offset).as_ptr(), length) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.queue.reset_device().is_err() {
            self.memory.abandon();
        }
    }
}
