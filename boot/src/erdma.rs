//! Hosts the `erdma` driver: its machine trait, and finding adapters and their network cards.
//!
//! An adapter has no packet interface. The virtio-net card with the same MAC address is its
//! partner, and carries the TCP connections that set its queues up.
//!
//! ```no_run
//! # fn run(mut system: boot::System) {
//! let found = boot::erdma::find(&mut system.pci);
//! for pair in &found.pairs {
//!     boot::log::info!("{} goes with {}", pair.adapter.address(), pair.card.address());
//! }
//! # }
//! ```
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::time::Duration;

use ::erdma::{Frames, Machine};

use crate::memory::frames;
use crate::pci::{self, Address, Function, Msix, Registers};
use crate::virtio::Net;

const IDS: (u16, u16) = (::erdma::VENDOR_ID, ::erdma::DEVICE_ID);
const VERSION: usize = 0x00;
/// The MAC address's last four bytes, and its first two, each as a big-endian number.
const MAC_LOW: usize = 0x18;
const MAC_HIGH: usize = 0x1c;

/// BAR 0 of any PCI function, with the frame allocator and the clock, as an [`erdma::Machine`].
///
/// Accesses are bounded by the BAR's size, as [`Registers`] describes.
#[derive(Clone, Copy, Debug)]
pub struct Bar0(Registers);

impl Bar0 {
    /// The frame allocator and the clock alone. Its registers read as all ones.
    pub const ABSENT: Self = Self(Registers::EMPTY);

    /// Maps the function's BAR 0, and lets the function reach memory. For an erdma function, use
    /// [`find`], which is safe.
    ///
    /// # Safety
    ///
    /// The result goes to one driver, written for this kind of function. Another's register writes
    /// could point the function at any memory.
    pub unsafe fn new(mut function: Function) -> Result<Self, pci::Error> {
        // SAFETY: the caller's promise, and the function is not used again.
        unsafe { Self::of(&mut function) }
    }

    /// As [`new`](Self::new), for a driver that keeps the function to control its bus mastering.
    ///
    /// # Safety
    ///
    /// As for `new`, and the function goes to no other driver.
    pub unsafe fn of(function: &mut Function) -> Result<Self, pci::Error> {
        let registers = function.memory_bar(0)?;
        function.enable_bus_mastering();
        Ok(Self(registers))
    }

    /// As [`of`](Self::of), but keeps the function from reaching memory. An earlier kernel may have
    /// left it running, so turn bus mastering on only once it has been reset.
    ///
    /// # Safety
    ///
    /// As for `of`.
    pub unsafe fn cut_off(function: &mut Function) -> Result<Self, pci::Error> {
        function.disable_bus_mastering();
        function.memory_bar(0).map(Self)
    }
}

// SAFETY: a `Bar0` is made from the function's one handle, once. `Registers` orders writes
// behind stores. The frame allocator hands out each frame once, at one address for the CPU and
// for devices, and DMA on x86 is coherent.
unsafe impl Machine for Bar0 {
    #[inline]
    fn read32(&self, offset: usize) -> u32 {
        self.0.read(offset)
    }

    #[inline]
    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller answers for the value.
        unsafe { self.0.write(offset, value) }
    }

    #[inline]
    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller answers for the value.
        unsafe { self.0.write(offset, value) }
    }

    fn allocate(&self, count: usize) -> Option<Frames> {
        let cpu = frames::allocate_above_reserve(count)?;
        let bus = cpu.as_ptr() as u64;
        Some(Frames { cpu, bus, count })
    }

    unsafe fn release(&self, run: Frames) {
        // SAFETY: the caller gives back what `allocate` returned, and is done with it.
        unsafe { frames::release(run.cpu, run.count) }
    }

    #[inline]
    fn now(&self) -> Duration {
        crate::clock::now()
    }

    fn bar_size(&self) -> usize {
        self.0.size()
    }
}

/// An erdma function whose registers are mapped, and that no driver has started yet.
#[derive(Debug)]
pub struct Adapter {
    function: Function,
    machine: Bar0,
    mac: [u8; 6],
}

impl Adapter {
    fn new(mut function: Function) -> Result<Self, pci::Error> {
        // An earlier kernel may have left it running, with rings in memory that is now ours.
        function.disable_bus_mastering();
        let machine = Bar0(function.memory_bar(0)?);
        let [_, _, a, b] = machine.read32(MAC_HIGH).to_be_bytes();
        let [c, d, e, f] = machine.read32(MAC_LOW).to_be_bytes();
        Ok(Self {
            function,
            machine,
            mac: [a, b, c, d, e, f],
        })
    }

    /// The function's address.
    pub fn address(&self) -> Address {
        self.function.address()
    }

    /// The MAC address, which its network card has too.
    pub fn mac(&self) -> [u8; 6] {
        self.mac
    }

    /// Its interrupts. Entry 0 is for commands and asynchronous events, and entry `n` for
    /// completion event queue `n`. MSI-X is always on, and an entry is masked unless it is routed.
    pub fn msix(&mut self) -> Result<Msix, pci::Error> {
        let mut msix = Msix::new(&mut self.function)?;
        msix.stays_on = true;
        Ok(msix)
    }

    /// Resets the adapter, then lets it reach memory, and gives the machine to start the driver on.
    ///
    /// An adapter that will not reset is logged and kept from memory, so it will not open either.
    pub fn into_machine(mut self) -> Bar0 {
        match ::erdma::reset(&self.machine) {
            Ok(()) => self.function.enable_bus_mastering(),
            Err(error) => log::warn!("erdma adapter {}: {error}", self.address()),
        }
        self.machine
    }
}

/// An adapter, and the network card with its MAC address.
#[derive(Debug)]
pub struct Pair {
    /// The adapter.
    pub adapter: Adapter,
    /// The card, already started.
    pub card: Net,
}

/// The adapters and network cards of a machine, each list in PCI order.
#[derive(Debug)]
#[non_exhaustive]
pub struct Found {
    /// The adapters that have a card.
    pub pairs: Vec<Pair>,
    /// The adapters that have none.
    pub lone_adapters: Vec<Adapter>,
    /// The cards that have no adapter. Drop those that you do not need, to free their buffers.
    pub lone_cards: Vec<Net>,
}

/// Takes every erdma function and virtio-net card out of `functions`, and pairs them by MAC
/// address. One that cannot be used is logged and left out.
pub fn find(functions: &mut Vec<Function>) -> Found {
    let mut found = Found {
        pairs: Vec::new(),
        lone_adapters: Vec::new(),
        lone_cards: Net::take_all(functions),
    };
    for function in functions.extract_if(.., |function| function.ids() == IDS) {
        let address = function.address();
        match Adapter::new(function) {
            // Both of the adapter's Linux drivers expect such functions, and pass over them.
            Ok(adapter) if adapter.machine.read32(VERSION) == 0 => {
                log::warn!("erdma adapter {address} has no version, so it is not in service");
            }
            Ok(adapter) => found.add(adapter),
            Err(error) => log::warn!("erdma adapter {address}: {error}"),
        }
    }
    found
}

impl Found {
    fn add(&mut self, mut adapter: Adapter) {
        // Both of the adapter's Linux drivers turn MSI-X on before they start it.
        match adapter.msix() {
            Ok(mut msix) => msix.enable_masked(),
            Err(error) => log::warn!("erdma adapter {}: {error}", adapter.address()),
        }
        let is_partner = |card: &mut Net| card.mac() == adapter.mac;
        let partner = self.lone_cards.extract_if(.., is_partner).next();
        match partner {
            Some(card) => self.pairs.push(Pair { adapter, card }),
            None => self.lone_adapters.push(adapter),
        }
    }
}
