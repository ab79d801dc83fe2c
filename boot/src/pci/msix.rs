//! MSI-X: a device's interrupts, each with a handler on one core.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;

use pci_types::capability::{MsixCapability, PciCapability};
use pci_types::{EndpointHeader, PciHeader};

use super::{ConfigSpace, Error, Function, Registers};
use crate::cpu::interrupts::Vector;
use crate::cpu::{self, apic};

const CAPABILITY_ID: u8 = 0x11;
const ENTRY_SIZE: usize = 16;
const ENTRY_ADDRESS_LOW: usize = 0;
const ENTRY_ADDRESS_HIGH: usize = 4;
const ENTRY_DATA: usize = 8;
const ENTRY_MASKED: usize = 12;
const MESSAGE_ADDRESS: u32 = 0xfee0_0000;
const MESSAGE_DESTINATION_SHIFT: u32 = 12;

/// A function's MSI-X table. Dropping it ends the interrupts that it routed.
///
/// A handler runs on its core, inside [`cpu::sleep`]. The function needs bus mastering.
///
/// ```no_run
/// use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
///
/// static RANG: AtomicBool = AtomicBool::new(false);
///
/// # fn run(mut function: boot::pci::Function) -> Result<(), boot::pci::Error> {
/// let mut msix = boot::pci::Msix::new(&mut function)?;
/// msix.route(0, boot::cpu::current(), || RANG.store(true, Relaxed))?;
/// while !RANG.load(Relaxed) {
///     boot::cpu::sleep(core::time::Duration::from_secs(1));
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Msix {
    space: ConfigSpace,
    capability: MsixCapability,
    table: Registers,
    routes: BTreeMap<u16, Vector>,
    /// Whether the function needs MSI-X even while nothing is routed.
    pub(crate) stays_on: bool,
}

impl Msix {
    /// Finds the function's table. MSI-X stays off until the first [`route`](Self::route).
    pub fn new(function: &mut Function) -> Result<Self, Error> {
        let capability = find_capability(function).ok_or(Error::NoMsix)?;
        let bar = function.memory_bar(capability.table_bar())?;
        let size = usize::from(capability.table_size()) * ENTRY_SIZE;
        let table = bar.narrow(capability.table_offset() as usize, size);
        Ok(Self {
            space: function.space,
            capability,
            table: table.ok_or(Error::NoMsix)?,
            routes: BTreeMap::new(),
            stays_on: false,
        })
    }

    /// Turns MSI-X on, with every entry masked.
    pub(crate) fn enable_masked(&mut self) {
        (0..self.entries()).for_each(|entry| self.write(entry, ENTRY_MASKED, 1));
        self.capability.set_function_mask(false, self.space);
        self.capability.set_enabled(true, self.space);
    }

    /// The number of entries in the table.
    pub fn entries(&self) -> u16 {
        self.capability.table_size()
    }

    /// Makes `entry` call `handler` on `core`, in place of any handler that it had.
    pub fn route(
        &mut self,
        entry: u16,
        core: usize,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<(), Error> {
        if entry >= self.entries() {
            return Err(Error::NoEntry(entry));
        }
        let id = cpu::apic_id(core).filter(|&id| id <= apic::LAST_SHORT_ID);
        let id = id.ok_or(Error::UnreachableCore(core))?;
        let vector = Vector::allocate(Arc::new(handler)).ok_or(Error::NoVector)?;
        if self.routes.is_empty() {
            self.enable_masked();
        }
        let address = MESSAGE_ADDRESS | id << MESSAGE_DESTINATION_SHIFT;
        self.write(entry, ENTRY_MASKED, 1);
        self.write(entry, ENTRY_ADDRESS_LOW, address);
        self.write(entry, ENTRY_ADDRESS_HIGH, 0);
        self.write(entry, ENTRY_DATA, vector.number().into());
        self.write(entry, ENTRY_MASKED, 0);
        self.routes.insert(entry, vector);
        Ok(())
    }

    fn write(&self, entry: u16, field: usize, value: u32) {
        // SAFETY: an entry is unmasked only while it points at an APIC.
        unsafe { (self.table).write(usize::from(entry) * ENTRY_SIZE + field, value) }
    }
}

impl Drop for Msix {
    fn drop(&mut self) {
        (self.routes.keys()).for_each(|&entry| self.write(entry, ENTRY_MASKED, 1));
        if !self.routes.is_empty() && !self.stays_on {
            self.capability.set_enabled(false, self.space);
        }
    }
}

impl Function {
    /// Turns MSI-X off, if an earlier kernel has left it on.
    pub(crate) fn disable_msix(&mut self) {
        if let Some(mut capability) = find_capability(self) {
            capability.set_enabled(false, self.space);
        }
    }
}

fn find_capability(function: &Function) -> Option<MsixCapability> {
    // `pci_types` would follow a list with a loop for ever, unless the search ends before it.
    function
        .capabilities()
        .find(|&(id, _)| id == CAPABILITY_ID)?;
    let header = EndpointHeader::from_header(PciHeader::new(function.address()), function.space)?;
    (header.capabilities(function.space)).find_map(|capability| match capability {
        PciCapability::MsiX(msix) => Some(msix),
        _ => None,
    })
}
