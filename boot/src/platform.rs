//! What the firmware's ACPI tables say about the machine.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ptr::NonNull;

use acpi::address::{AddressSpace, GenericAddress};
use acpi::fadt::Fadt;
use acpi::madt::{Madt, MadtEntry};
use acpi::mcfg::{Mcfg, McfgEntry};
use acpi::{AcpiHandler, AcpiTables, PhysicalMapping};

use crate::memory::{exhausted, paging};

const PROCESSOR_ENABLED: u32 = 1;
const TIMER_IRQ: u8 = 0;

static PLATFORM: spin::Once<Platform> = spin::Once::new();

/// A machine without ACPI has the default: one core, legacy PCI access and no power control.
#[derive(Default)]
pub(crate) struct Platform {
    pub apic_ids: Vec<u32>,
    pub ecam: Vec<McfgEntry>,
    /// The port of the power-management timer.
    pub pm_timer: Option<u16>,
    /// The I/O APIC's address, and its pin, at which the interval timer interrupts.
    pub timer_pin: Option<(u64, u32)>,
    pub power: PowerPorts,
}

/// ACPI's fixed hardware. It comes as an A block and, rarely, a B block.
#[derive(Default)]
pub(crate) struct PowerPorts {
    /// The port of each status register, and of its enable register.
    pub events: [Option<(u16, u16)>; 2],
    pub controls: [Option<u16>; 2],
    /// What to write to each control register to power off.
    pub off_types: Option<[u8; 2]>,
    /// A port, and the byte that takes the fixed hardware over from the firmware.
    pub enable: Option<(u16, u8)>,
    /// A port, and the byte that restarts the machine.
    pub reset: Option<(u16, u8)>,
}

pub(crate) fn init(rsdp: Option<usize>) -> &'static Platform {
    // SAFETY: the loader gave the address, and without one the machine has a BIOS or nothing.
    let tables = unsafe {
        match rsdp {
            Some(address) => AcpiTables::from_rsdp(Identity, address),
            None => AcpiTables::search_for_rsdp_bios(Identity),
        }
    };
    let mut platform = Platform::default();
    match tables {
        Ok(tables) => platform.read(&tables),
        Err(_) => log::warn!("found no ACPI tables, so only one core runs"),
    }
    PLATFORM.call_once(|| platform)
}

/// The platform, which is the default one until the tables have been read.
pub(crate) fn get() -> &'static Platform {
    static UNKNOWN: spin::Once<Platform> = spin::Once::new();
    (PLATFORM.get()).unwrap_or_else(|| UNKNOWN.call_once(Platform::default))
}

impl Platform {
    fn read(&mut self, tables: &AcpiTables<Identity>) {
        if let Ok(madt) = tables.find_table::<Madt>() {
            self.read_interrupt_controllers(madt.get().entries());
        }
        if let Ok(mcfg) = tables.find_table::<Mcfg>() {
            self.ecam = mcfg.entries().to_vec();
        }
        if let Ok(fadt) = tables.find_table::<Fadt>() {
            self.pm_timer = fadt.pm_timer_block().ok().flatten().and_then(port);
            self.power = power_ports(&fadt);
        }
        let mut definitions = tables.dsdt().into_iter().chain(tables.ssdts());
        self.power.off_types = definitions.find_map(|table| {
            let length = table.length as usize;
            let start = map(table.address, length);
            // SAFETY: the table is mapped, and nothing writes to it.
            power_off_types(unsafe { NonNull::slice_from_raw_parts(start, length).as_ref() })
        });
    }

    fn read_interrupt_controllers<'a>(&mut self, entries: impl Iterator<Item = MadtEntry<'a>>) {
        let mut io_apics = Vec::new();
        let mut timer_line = u32::from(TIMER_IRQ);
        for entry in entries {
            match entry {
                MadtEntry::LocalApic(core) => self.add_core(core.apic_id.into(), core.flags),
                MadtEntry::LocalX2Apic(core) => self.add_core(core.x2apic_id, core.flags),
                MadtEntry::IoApic(chip) => {
                    io_apics.push((chip.global_system_interrupt_base, chip.io_apic_address));
                }
                MadtEntry::InterruptSourceOverride(moved) if moved.irq == TIMER_IRQ => {
                    timer_line = moved.global_system_interrupt;
                }
                _ => {}
            }
        }
        let chip = io_apics.into_iter().filter(|chip| chip.0 <= timer_line);
        self.timer_pin = (chip.max()).map(|(first, address)| (address.into(), timer_line - first));
    }

    /// Firmware lists empty sockets too, and some lists a core in both forms.
    fn add_core(&mut self, id: u32, flags: u32) {
        if flags & PROCESSOR_ENABLED != 0 && !self.apic_ids.contains(&id) {
            self.apic_ids.push(id);
        }
    }
}

fn power_ports(fadt: &Fadt) -> PowerPorts {
    let event = |block: Option<GenericAddress>| {
        let status = port(block?)?;
        // The block's first half is the status register, and its second the enable register.
        Some((
            status,
            status.checked_add((block?.bit_width / 8 / 2).into())?,
        ))
    };
    let events = [
        fadt.pm1a_event_block().ok(),
        fadt.pm1b_event_block().ok().flatten(),
    ];
    let controls = [
        fadt.pm1a_control_block().ok(),
        fadt.pm1b_control_block().ok().flatten(),
    ];
    let can_reset = { fadt.flags }.supports_system_reset_via_fadt();
    let reset = can_reset.then(|| fadt.reset_register().ok().and_then(port));
    let command = u16::try_from(fadt.smi_cmd_port).ok();
    PowerPorts {
        events: events.map(event),
        controls: controls.map(|block| port(block?)),
        off_types: None,
        enable: (command.filter(|&port| port != 0)).map(|port| (port, fadt.acpi_enable)),
        reset: reset.flatten().map(|port| (port, fadt.reset_value)),
    }
}

fn port(register: GenericAddress) -> Option<u16> {
    let is_port = register.address_space == AddressSpace::SystemIo && register.address != 0;
    u16::try_from(register.address).ok().filter(|_| is_port)
}

/// Finds `Name (_S5, Package () { a, b, ... })` in AML. Firmware writes it as plain constants,
/// so this needs no interpreter.
pub(crate) fn power_off_types(aml: &[u8]) -> Option<[u8; 2]> {
    const NAME_AND_PACKAGE: &[u8] = b"_S5_\x12";
    const BYTE_PREFIX: u8 = 0x0a;

    let mut windows = aml.windows(NAME_AND_PACKAGE.len());
    let start = windows.position(|window| window == NAME_AND_PACKAGE)?;
    let mut bytes = aml[start + NAME_AND_PACKAGE.len()..].iter().copied();
    // The length's first byte says how many more it has. The element count follows them.
    let more_length_bytes = bytes.next()? >> 6;
    bytes.nth(more_length_bytes.into())?;
    let mut integer = || match bytes.next()? {
        BYTE_PREFIX => bytes.next(),
        constant @ (0 | 1) => Some(constant),
        _ => None,
    };
    Some([integer()?, integer()?])
}

fn map<T>(address: usize, size: usize) -> NonNull<T> {
    // Page 0 stays unmapped, and reads as zeros here. The search for the root pointer looks at a
    // word of it, and some firmware lists a table at address 0.
    static NOTHING: [u64; 8] = [0; 8];
    if address < crate::memory::FRAME_SIZE && size <= size_of_val(&NOTHING) {
        return NonNull::from(&NOTHING).cast();
    }
    paging::map_firmware(address as u64, size as u64)
        .and(NonNull::new(address as *mut T))
        .unwrap_or_else(|| exhausted("the ACPI tables"))
}

/// Maps each table at its own address, and leaves it mapped.
#[derive(Clone)]
struct Identity;

impl AcpiHandler for Identity {
    unsafe fn map_physical_region<T>(
        &self,
        address: usize,
        size: usize,
    ) -> PhysicalMapping<Self, T> {
        // SAFETY: `map` has mapped all of it, for good.
        unsafe { PhysicalMapping::new(address, map(address, size), size, size, Self) }
    }

    fn unmap_physical_region<T>(_: &PhysicalMapping<Self, T>) {}
}

#[cfg(test)]
mod tests {
    use super::power_off_types;

    #[test]
    fn reads_the_power_off_package_in_each_encoding() {
        let zeros = b"\x08_S4_\x12\x06\x04\x01\x01\0\0\x08_S5_\x12\x06\x04\0\0\0\0";
        assert_eq!(power_off_types(zeros), Some([0, 0]));
        let bytes = b"\x08\\_S5_\x12\x48\x00\x04\x0a\x07\x01\0\0";
        assert_eq!(power_off_types(bytes), Some([7, 1]));
        for length in 0..13 {
            assert_eq!(power_off_types(&bytes[..length]), None);
        }
    }
}
