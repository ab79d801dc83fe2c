//! virtio-net (virtio 1.2, section 5.1), with no offloads.

use alloc::vec;
use alloc::vec::Vec;
use core::ptr::NonNull;

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::{Buffer, DeviceType, Error, Queue, Transport};
use crate::memory::{FRAME_SIZE, Frames};
use crate::pci::{Address, Function};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    struct Features: u64 {
        const MTU = 1 << 3;
        const MAC = 1 << 5;
        /// Alibaba's own driver for its card refuses to work without this.
        const MERGEABLE_BUFFERS = 1 << 15;
        const STATUS = 1 << 16;
        const ANY_LAYOUT = 1 << 27;
    }
}

const CONFIG_MAC: usize = 0;
const CONFIG_STATUS: usize = 6;
const CONFIG_MTU: usize = 10;
const STATUS_LINK_UP: u16 = 1;

const RECEIVE_QUEUE: u16 = 0;
const TRANSMIT_QUEUE: u16 = 1;
const RECEIVE_BUFFERS: u16 = 128;
const TRANSMIT_BUFFERS: u16 = 64;

const SHORT_HEADER_SIZE: usize = 10;
/// With `num_buffers` at its end.
const HEADER_SIZE: usize = 12;
/// Where the frame starts in a buffer. The header ends there.
const FRAME_OFFSET: usize = 16;
const ETHERNET_HEADER_SIZE: usize = 14;
const VLAN_TAG_SIZE: usize = 4;
const DEFAULT_MTU: u16 = 1500;
const LEAST_MTU: u16 = 68;
const CACHE_LINE: usize = 64;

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
    transport: Transport,
    mac: [u8; 6],
    mtu: u16,
    receive: Packets,
    transmit: Packets,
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
        let mut transport = Transport::new(function, Features::all().bits())?;
        if !has(&transport, Features::MAC) {
            return Err(Error::Features);
        }
        let mtu = has(&transport, Features::MTU)
            .then(|| u16::from_le_bytes(transport.config(CONFIG_MTU)))
            .filter(|&mtu| mtu >= LEAST_MTU)
            .unwrap_or(DEFAULT_MTU);
        let mut card = Self {
            mac: transport.config(CONFIG_MAC),
            mtu,
            receive: Packets::new(&mut transport, RECEIVE_QUEUE, RECEIVE_BUFFERS, mtu)?,
            transmit: Packets::new(&mut transport, TRANSMIT_QUEUE, TRANSMIT_BUFFERS, mtu)?,
            transport,
        };
        card.transport.start();
        card.receive.offer_all();
        Ok(card)
    }

    /// The function's address.
    pub fn address(&self) -> Address {
        self.transport.address()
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
        if mtu > self.mtu && !has(&self.transport, Features::MTU) {
            self.grow(mtu);
        }
        mtu.min(self.mtu)
    }

    fn grow(&mut self, mtu: u16) -> Option<()> {
        let [receive, transmit] = [&self.receive, &self.transmit].map(|it| buffers(it.slots, mtu));
        let memories = [receive?, transmit?];
        self.transport.reset().ok()?;
        for (packets, memory) in [&mut self.receive, &mut self.transmit]
            .into_iter()
            .zip(memories)
        {
            // SAFETY: the device has just been reset.
            unsafe { packets.queue.clear() };
            (packets.memory, packets.slot_size) = memory;
            packets.spare = (0..packets.slots).collect();
            packets.continuations = packets.continuations.map(|_| 0);
        }
        self.mtu = mtu;
        // SAFETY: both of its queues have been cleared.
        let restarted = unsafe { self.transport.restart() };
        (restarted.inspect_err(|error| log::error!("network card {}: {error}", self.address())))
            .ok()?;
        self.receive.offer_all();
        Some(())
    }

    /// Whether the link is up. It reads a register.
    pub fn link_is_up(&self) -> bool {
        !has(&self.transport, Features::STATUS)
            || u16::from_le_bytes(self.transport.config(CONFIG_STATUS)) & STATUS_LINK_UP != 0
    }

    /// Whether a frame has arrived. It reads one word of RAM, and no register.
    #[inline]
    pub fn frame_waiting(&self) -> bool {
        self.receive.queue.has_used()
    }

    /// Takes back the buffers that were sent, and tells whether one is spare.
    fn can_transmit(&mut self) -> bool {
        while let Some((slot, _)) = self.transmit.take_used() {
            self.transmit.spare.push(slot);
        }
        !self.transmit.spare.is_empty()
    }
}

fn is_card(function: &Function) -> bool {
    super::device_type(function) == Some(DeviceType::Network)
}

fn has(transport: &Transport, feature: Features) -> bool {
    Features::from_bits_truncate(transport.features()).contains(feature)
}

impl Drop for Net {
    fn drop(&mut self) {
        if self.transport.reset().is_err() {
            self.receive.memory.abandon();
            self.transmit.memory.abandon();
        }
    }
}

impl phy::Device for Net {
    type RxToken<'a> = ReceiveToken<'a>;
    type TxToken<'a> = TransmitToken<'a>;

    fn receive(&mut self, _: Instant) -> Option<(ReceiveToken<'_>, TransmitToken<'_>)> {
        if !self.frame_waiting() || !self.can_transmit() {
            return None;
        }
        let (slot, length) = self.receive.take_frame()?;
        let frame = ReceiveToken {
            packets: &mut self.receive,
            slot,
            length,
        };
        Some((frame, TransmitToken(&mut self.transmit)))
    }

    fn transmit(&mut self, _: Instant) -> Option<TransmitToken<'_>> {
        (self.can_transmit()).then_some(TransmitToken(&mut self.transmit))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = ETHERNET_HEADER_SIZE + usize::from(self.mtu);
        capabilities
    }
}

/// A frame that [`Net`] has received. Its buffer goes back to the card when it is dropped.
#[derive(Debug)]
pub struct ReceiveToken<'a> {
    packets: &'a mut Packets,
    slot: u16,
    length: usize,
}

impl phy::RxToken for ReceiveToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.packets.frame(self.slot)[..self.length])
    }
}

impl Drop for ReceiveToken<'_> {
    fn drop(&mut self) {
        self.packets.offer(self.slot);
        self.packets.queue.notify();
    }
}

/// Room for [`Net`] to send one frame, of at most the MTU, an Ethernet header and a VLAN's tag.
#[derive(Debug)]
pub struct TransmitToken<'a>(&'a mut Packets);

impl phy::TxToken for TransmitToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let slot = self.0.spare.pop().expect("a token has a spare buffer");
        let result = write(&mut self.0.frame(slot)[..length]);
        self.0.lend(slot, length, Buffer::readable);
        self.0.queue.notify();
        result
    }
}

/// A queue and its buffers. A buffer is known by its slot, and is with the device or with us.
#[derive(Debug)]
struct Packets {
    queue: Queue,
    memory: Frames,
    header_size: usize,
    /// Whether the header needs a descriptor of its own.
    is_split: bool,
    /// If the device may spread a frame over several buffers, how many of the last are yet to come.
    continuations: Option<u16>,
    slots: u16,
    slot_size: usize,
    spare: Vec<u16>,
    /// The slot of each open request, by the request's id.
    lent: Vec<u16>,
}

/// The memory for so many slots, and the size of each.
fn buffers(slots: u16, mtu: u16) -> Option<(Frames, usize)> {
    let largest_frame = ETHERNET_HEADER_SIZE + VLAN_TAG_SIZE + usize::from(mtu);
    let slot_size = (FRAME_OFFSET + largest_frame).next_multiple_of(CACHE_LINE);
    let memory = Frames::zeroed((usize::from(slots) * slot_size).div_ceil(FRAME_SIZE))?;
    Some((memory, slot_size))
}

impl Packets {
    fn new(transport: &mut Transport, index: u16, most: u16, mtu: u16) -> Result<Self, Error> {
        let is_legacy = transport.is_legacy();
        let has_mergeable = has(transport, Features::MERGEABLE_BUFFERS);
        let merges = has_mergeable && index == RECEIVE_QUEUE;
        let is_split = is_legacy && !merges && !has(transport, Features::ANY_LAYOUT);
        let descriptors = 1 + u16::from(is_split);
        let queue = transport.queue(index, most * descriptors)?;
        let slots = most.min(queue.size() / descriptors);
        if slots == 0 {
            return Err(Error::NoQueue(index));
        }
        let (memory, slot_size) = buffers(slots, mtu).ok_or(Error::OutOfMemory)?;
        Ok(Self {
            memory,
            header_size: match is_legacy && !has_mergeable {
                true => SHORT_HEADER_SIZE,
                false => HEADER_SIZE,
            },
            is_split,
            continuations: merges.then_some(0),
            slots,
            slot_size,
            spare: (0..slots).collect(),
            lent: vec![0; queue.size().into()],
            queue,
        })
    }

    fn capacity(&self) -> usize {
        self.slot_size - FRAME_OFFSET
    }

    fn frame(&mut self, slot: u16) -> &mut [u8] {
        &mut self.bytes(slot)[FRAME_OFFSET..]
    }

    /// All of a slot that the device does not hold.
    fn bytes(&mut self, slot: u16) -> &mut [u8] {
        let offset = usize::from(slot) * self.slot_size;
        // SAFETY: the slot lies in our frames, and only a token that holds it asks for it.
        unsafe {
            NonNull::slice_from_raw_parts(self.memory.start().add(offset), self.slot_size).as_mut()
        }
    }

    fn offer_all(&mut self) {
        while let Some(slot) = self.spare.pop() {
            self.offer(slot);
        }
        self.queue.notify();
    }

    /// Lends a slot for the device to receive into.
    fn offer(&mut self, slot: u16) {
        self.lend(slot, self.capacity(), Buffer::writable);
    }

    fn lend(&mut self, slot: u16, length: usize, buffer: fn(u64, u32) -> Buffer) {
        let offset = usize::from(slot) * self.slot_size + FRAME_OFFSET;
        let frame = self.memory.address() + offset as u64;
        let in_first = self.header_size + if self.is_split { 0 } else { length };
        let first = buffer(frame - self.header_size as u64, in_first as u32);
        let second = self.is_split.then(|| buffer(frame, length as u32));
        let chain = [first].into_iter().chain(second);
        // SAFETY: the slot is not touched until `take_used` returns it, nor freed before a reset.
        let id = unsafe { self.queue.push(chain) }.expect("every slot has its descriptors");
        self.lent[usize::from(id)] = slot;
    }

    /// The next slot that the device has filled. A buffer holds any frame that the link carries, so
    /// the parts of a longer one are given as empty frames.
    fn take_frame(&mut self) -> Option<(u16, usize)> {
        let (slot, length) = self.take_used()?;
        let header = &self.bytes(slot)[..FRAME_OFFSET];
        let buffers = u16::from_le_bytes([header[FRAME_OFFSET - 2], header[FRAME_OFFSET - 1]]);
        let is_whole = match &mut self.continuations {
            None => true,
            Some(left @ 0) => {
                *left = buffers.saturating_sub(1).min(RECEIVE_BUFFERS);
                *left == 0
            }
            Some(left) => {
                *left -= 1;
                false
            }
        };
        Some((slot, if is_whole { length } else { 0 }))
    }

    /// A slot that the device is done with, and the length of the frame that it wrote there.
    fn take_used(&mut self) -> Option<(u16, usize)> {
        let used = self.queue.pop().ok()??;
        let length = (used.length as usize).saturating_sub(self.header_size);
        Some((self.lent[usize::from(used.id)], length.min(self.capacity())))
    }
}
