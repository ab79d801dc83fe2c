//! PCI functions, their registers and their interrupts.
//!
//! The firmware has numbered the buses and placed the BARs. A driver takes its [`Function`] out
//! of [`System::pci`](crate::System::pci), and so is its only user.
//!
//! ```no_run
//! const NVME: (u8, u8, u8) = (0x01, 0x08, 0x02);
//!
//! # fn run(mut system: boot::System) -> Result<(), boot::pci::Error> {
//! for mut drive in system.pci.extract_if(.., |function| function.class() == NVME) {
//!     let version: u32 = drive.memory_bar(0)?.read(0x08);
//!     boot::log::info!("{drive} speaks NVMe {version:#x}");
//! }
//! # Ok(())
//! # }
//! ```
#![allow(unsafe_code)]

mod config;
mod function;
mod hotplug;
mod msix;
mod registers;

use alloc::vec::Vec;

use acpi::mcfg::McfgEntry;
use pci_types::{CommandRegister, ConfigRegionAccess, HeaderType, PciHeader};

use config::ConfigSpace;
pub use function::Function;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) use function::walk_capabilities;
pub use hotplug::Watcher;
pub use msix::Msix;
pub use pci_types::PciAddress as Address;
pub use registers::{Ports, Registers, Word};

const DEVICES_ON_A_BUS: u8 = 32;
const FUNCTIONS_IN_A_DEVICE: u8 = 8;
/// What the vendor id reads as where nothing answers.
const NO_VENDORS: [u16; 2] = [0, u16::MAX];
// The register and the bits of each window's base: plain, and the two halves of prefetchable.
const BRIDGE_IO_BASE: (u16, u32) = (0x1c, 0xf0);
const BRIDGE_MEMORY_BASES: [(u16, u32); 3] = [(0x20, 0xfff0), (0x24, 0xfff0), (0x28, u32::MAX)];

/// Why a function's resource cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The BAR with this index does not exist, or is of the other kind.
    #[error("the device has no BAR {0} of the kind that its driver needs")]
    NoBar(u8),
    /// The firmware gave the BAR with this index no address.
    #[error(
        "BAR {0} has no address; enable 64-bit PCI decoding in the firmware, or move the device"
    )]
    Unassigned(u8),
    /// There is no free address for the BAR with this index, of a function that was plugged in.
    #[error("its bridge has no room for BAR {0}; restart the machine")]
    NoRoom(u8),
    /// There is no memory for the page tables of the BAR with this index, or it is out of reach.
    #[error("BAR {0} cannot be mapped; give the machine more memory")]
    Unmappable(u8),
    /// The function has no MSI-X table, or one that does not fit its BAR.
    #[error("the device offers no MSI-X interrupts")]
    NoMsix,
    /// The MSI-X table has no entry with this index.
    #[error("the device has no MSI-X entry {0}")]
    NoEntry(u16),
    /// The core with this number does not run, or its APIC id is above 254.
    #[error("device interrupts cannot reach core {0}; choose a lower one")]
    UnreachableCore(usize),
    /// Every interrupt vector has a handler.
    #[error("all interrupt vectors are in use")]
    NoVector,
}

/// Finds every function, and opens every bridge for traffic in both directions.
///
/// It tries every bus number, because only AML tells which root buses there are besides bus 0.
pub(crate) fn enumerate(ecam: &[McfgEntry]) -> Vec<Function> {
    let mut functions = Vec::new();
    for space in ConfigSpace::all(ecam) {
        for header in space.buses().flat_map(|bus| headers_on(space, bus)) {
            match header.header_type(space) {
                HeaderType::Endpoint => functions.push(Function::new(space, header.address())),
                HeaderType::PciPciBridge => open_bridge(space, header),
                _ => {}
            }
        }
    }
    functions
}

fn headers_on(space: ConfigSpace, bus: u8) -> impl Iterator<Item = PciHeader> {
    let present = move |device, function| {
        let header = PciHeader::new(Address::new(space.segment(), bus, device, function));
        (!NO_VENDORS.contains(&header.id(space).0)).then_some(header)
    };
    (0..DEVICES_ON_A_BUS).flat_map(move |device| {
        let functions = match present(device, 0) {
            Some(first) if first.has_multiple_functions(space) => FUNCTIONS_IN_A_DEVICE,
            Some(_) => 1,
            None => 0,
        };
        (0..functions).filter_map(move |function| present(device, function))
    })
}

/// UEFI leaves a bridge closed unless it has a driver for something behind it.
fn open_bridge(space: ConfigSpace, mut bridge: PciHeader) {
    // A window that the firmware never set starts at 0, where it would hide other devices.
    let is_set = |&(offset, mask): &(u16, u32)| {
        // SAFETY: reading configuration space has no effect.
        unsafe { space.read(bridge.address(), offset) & mask != 0 }
    };
    let mut open = CommandRegister::BUS_MASTER_ENABLE;
    open.set(CommandRegister::IO_ENABLE, is_set(&BRIDGE_IO_BASE));
    open.set(
        CommandRegister::MEMORY_ENABLE,
        BRIDGE_MEMORY_BASES.iter().any(is_set),
    );
    if !bridge.command(space).contains(open) {
        bridge.update_command(space, |command| command | open);
    }
}
