//! Configuration space, through ECAM or the legacy ports.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use acpi::mcfg::McfgEntry;
use pci_types::{ConfigRegionAccess, PciAddress};
use spin::mutex::SpinMutex;
use x86_64::instructions::port::Port;

use super::Registers;

const ECAM_BUS_SIZE: usize = 1 << 20;
const ECAM_FUNCTION_SIZE: usize = 1 << 12;
const LEGACY_FUNCTION_SIZE: u16 = 1 << 8;
const LEGACY_ADDRESS_PORT: u16 = 0xcf8;
const LEGACY_DATA_PORT: u16 = 0xcfc;
const LEGACY_ENABLE: u32 = 1 << 31;

/// The way to some buses of one segment.
#[derive(Clone, Copy, Debug)]
pub(super) enum ConfigSpace {
    Ecam {
        window: Registers,
        segment: u16,
        first_bus: u8,
        last_bus: u8,
    },
    Legacy,
}

impl ConfigSpace {
    /// The windows that ACPI lists, or the legacy ports if none can be used.
    pub fn all(ecam: &[McfgEntry]) -> Vec<Self> {
        let mut spaces: Vec<_> = ecam.iter().filter_map(Self::map).collect();
        if spaces.is_empty() {
            spaces.push(Self::Legacy);
        }
        spaces
    }

    fn map(entry: &McfgEntry) -> Option<Self> {
        let (first_bus, last_bus) = (entry.bus_number_start, entry.bus_number_end);
        let buses = usize::from(last_bus.checked_sub(first_bus)?) + 1;
        // The base address is that of bus 0, even if the window starts later.
        let skipped = u64::from(first_bus) * ECAM_BUS_SIZE as u64;
        let start = { entry.base_address }.checked_add(skipped)?;
        Some(Self::Ecam {
            // SAFETY: ACPI says that configuration space is there.
            window: unsafe { Registers::map(start, buses * ECAM_BUS_SIZE) }?,
            segment: entry.pci_segment_group,
            first_bus,
            last_bus,
        })
    }

    pub fn segment(self) -> u16 {
        match self {
            Self::Ecam { segment, .. } => segment,
            Self::Legacy => 0,
        }
    }

    pub fn buses(self) -> RangeInclusive<u8> {
        match self {
            Self::Ecam {
                first_bus,
                last_bus,
                ..
            } => first_bus..=last_bus,
            Self::Legacy => 0..=u8::MAX,
        }
    }

    /// The function's place among all that this space could hold.
    fn index(self, address: PciAddress) -> u16 {
        let bus = address.bus() - self.buses().start();
        u16::from_be_bytes([bus, address.device() << 3 | address.function()])
    }

    fn ecam_offset(self, address: PciAddress, offset: u16) -> usize {
        usize::from(self.index(address)) * ECAM_FUNCTION_SIZE
            + usize::from(offset) % ECAM_FUNCTION_SIZE
    }

    /// Selects a register, and lends the data port. The ports do not reach extended registers.
    fn with_data_port<T>(
        self,
        address: PciAddress,
        offset: u16,
        access: impl FnOnce(Port<u32>) -> T,
    ) -> Option<T> {
        static ADDRESS_PORT: SpinMutex<Port<u32>> = SpinMutex::new(Port::new(LEGACY_ADDRESS_PORT));
        (offset < LEGACY_FUNCTION_SIZE).then(|| {
            let selection = LEGACY_ENABLE | u32::from(self.index(address)) << 8 | u32::from(offset);
            let mut address_port = ADDRESS_PORT.lock();
            // SAFETY: selecting a register has no effect on its function.
            unsafe { address_port.write(selection) };
            access(Port::new(LEGACY_DATA_PORT))
        })
    }
}

impl ConfigRegionAccess for ConfigSpace {
    unsafe fn read(&self, address: PciAddress, offset: u16) -> u32 {
        match self {
            Self::Ecam { window, .. } => window.read(self.ecam_offset(address, offset)),
            Self::Legacy => self
                // SAFETY: reading configuration space has no effect.
                .with_data_port(address, offset, |mut port| unsafe { port.read() })
                .unwrap_or(u32::MAX),
        }
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        // SAFETY: the caller answers for the write's effect.
        unsafe {
            match self {
                Self::Ecam { window, .. } => window.write(self.ecam_offset(address, offset), value),
                Self::Legacy => {
                    self.with_data_port(address, offset, |mut port| port.write(value));
                }
            }
        }
    }
}
