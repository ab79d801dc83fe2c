//! One PCI function: its identity, BARs and capabilities.

use core::fmt;

use pci_types::{Bar, CommandRegister, ConfigRegionAccess, EndpointHeader, MAX_BARS, PciHeader};

use super::{Address, ConfigSpace, Error, Ports, Registers};

const DECODING: CommandRegister = CommandRegister::IO_ENABLE.union(CommandRegister::MEMORY_ENABLE);

const FIRST_BAR: u16 = 0x10;
const BAR_IS_PORTS: u32 = 0b001;
const BAR_RESERVED_TYPE: u32 = 0b010;
const BAR_PORT_FLAGS: u32 = 0b011;
const CAPABILITY_POINTER: u16 = 0x34;
/// All that fit in configuration space. A longer list is a loop.
const MOST_CAPABILITIES: usize = 48;

#[derive(Clone, Copy, Debug)]
pub(super) enum Window {
    Memory { start: u64, size: u64 },
    Ports { start: u32, size: u32 },
}

/// A PCI function. It prints as its address and ids: `0000:00:03.0 [1af4:1000]`.
#[derive(Debug)]
pub struct Function {
    pub(super) space: ConfigSpace,
    address: Address,
    ids: (u16, u16),
    class: (u8, u8, u8),
    /// Measured at first use, since that disturbs a function, and most belong to no driver.
    windows: Option<[Option<Window>; MAX_BARS]>,
}

impl Function {
    pub(super) fn new(space: ConfigSpace, address: Address) -> Self {
        let header = PciHeader::new(address);
        let (_revision, class, subclass, interface) = header.revision_and_class(space);
        Self {
            space,
            address,
            ids: header.id(space),
            class: (class, subclass, interface),
            windows: None,
        }
    }

    /// Its segment, bus, device and function numbers.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its vendor id and device id.
    pub fn ids(&self) -> (u16, u16) {
        self.ids
    }

    /// Its class, subclass and programming interface.
    pub fn class(&self) -> (u8, u8, u8) {
        self.class
    }

    /// Reads the aligned 32 bits of configuration space that hold `offset`.
    pub fn read_config(&self, offset: u16) -> u32 {
        // SAFETY: the function exists, and reading configuration space has no effect.
        unsafe { self.space.read(self.address, offset & !3) }
    }

    /// The id and the offset in configuration space of each capability.
    pub fn capabilities(&self) -> impl Iterator<Item = (u8, u16)> {
        let listed = self.header().status(self.space).has_capability_list();
        walk_capabilities(|offset| self.read_config(offset)).take_while(move |_| listed)
    }

    /// Maps the whole of a memory BAR, 32 or 64 bits wide, and turns memory decoding on.
    pub fn memory_bar(&mut self, index: u8) -> Result<Registers, Error> {
        let Some(Window::Memory { start, size }) = self.window(index) else {
            return Err(Error::NoBar(index));
        };
        if start == 0 {
            return Err(Error::Unassigned(index));
        }
        // SAFETY: the firmware set this range aside for the function.
        let registers = unsafe { Registers::map(start, size as usize) };
        self.enable(CommandRegister::MEMORY_ENABLE);
        registers.ok_or(Error::Unmappable(index))
    }

    /// The ports of an I/O BAR. It turns I/O decoding on.
    pub fn io_bar(&mut self, index: u8) -> Result<Ports, Error> {
        let Some(Window::Ports { start, size }) = self.window(index) else {
            return Err(Error::NoBar(index));
        };
        // SAFETY: the firmware set these ports aside for the function.
        let ports = unsafe { Ports::new(start, size) }.ok_or(Error::Unassigned(index))?;
        self.enable(CommandRegister::IO_ENABLE);
        Ok(ports)
    }

    /// Lets the function reach memory. Its legacy interrupt line is turned off.
    pub fn enable_bus_mastering(&mut self) {
        self.enable(CommandRegister::BUS_MASTER_ENABLE | CommandRegister::INTERRUPT_DISABLE);
    }

    /// Keeps the function from reaching memory.
    pub fn disable_bus_mastering(&mut self) {
        (self.header()).update_command(self.space, |old| old - CommandRegister::BUS_MASTER_ENABLE);
    }

    fn header(&self) -> PciHeader {
        PciHeader::new(self.address)
    }

    fn enable(&mut self, bits: CommandRegister) {
        if !self.header().command(self.space).contains(bits) {
            self.header().update_command(self.space, |old| old | bits);
        }
    }

    pub(super) fn window(&mut self, index: u8) -> Option<Window> {
        let windows = self.windows.unwrap_or_else(|| self.measure_all());
        *self.windows.insert(windows).get(usize::from(index))?
    }

    /// Measuring a BAR moves it for a moment, so the function must not decode meanwhile.
    fn measure_all(&self) -> [Option<Window>; MAX_BARS] {
        let command = self.header().command(self.space);
        (self.header()).update_command(self.space, |_| command - DECODING);
        let mut windows = [None; MAX_BARS];
        let mut index = 0;
        while let Some(window) = windows.get_mut(usize::from(index)) {
            let bar = self.read_bar(index);
            *window = bar.map(|bar| self.measure(index, bar));
            index += 1 + u8::from(matches!(bar, Some(Bar::Memory64 { .. })));
        }
        self.header().update_command(self.space, |_| command);
        windows
    }

    fn read_bar(&self, index: u8) -> Option<Bar> {
        // `pci_types` panics at a reserved type.
        let kind = self.read_config(bar_offset(index)) & (BAR_IS_PORTS | BAR_RESERVED_TYPE);
        let header = EndpointHeader::from_header(self.header(), self.space)?;
        (kind != BAR_RESERVED_TYPE).then(|| header.bar(index, self.space))?
    }

    fn measure(&self, index: u8, bar: Bar) -> Window {
        let memory = |start, size| Window::Memory { start, size };
        match bar {
            Bar::Memory32 { address, size, .. } => memory(address.into(), size.into()),
            Bar::Memory64 { address, size, .. } => memory(address, size),
            Bar::Io { port } => {
                let offset = bar_offset(index);
                // SAFETY: decoding is off, and the BAR gets its address back.
                let writable = unsafe {
                    self.space.write(self.address, offset, u32::MAX);
                    let writable = self.read_config(offset) & !BAR_PORT_FLAGS;
                    self.space.write(self.address, offset, port);
                    writable
                };
                let size = writable & writable.wrapping_neg();
                Window::Ports { start: port, size }
            }
        }
    }
}

#[cfg(test)]
impl Function {
    /// The function whose configuration space is `window`.
    pub(crate) fn over(window: Registers) -> Self {
        let space = ConfigSpace::Ecam {
            window,
            segment: 0,
            first_bus: 0,
            last_bus: 0,
        };
        Self::new(space, Address::new(0, 0, 0, 0))
    }
}

/// Follows the list of capabilities in the configuration space that `read` reads.
pub(crate) fn walk_capabilities(read: impl Fn(u16) -> u32) -> impl Iterator<Item = (u8, u16)> {
    let mut next = read(CAPABILITY_POINTER) as u8;
    let walk = core::iter::from_fn(move || {
        let offset = u16::from(next & !3);
        let [id, link, ..] = read(offset).to_le_bytes();
        next = link;
        (offset > CAPABILITY_POINTER).then_some((id, offset))
    });
    walk.take(MOST_CAPABILITIES)
}

pub(super) fn bar_offset(index: u8) -> u16 {
    FIRST_BAR + 4 * u16::from(index)
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (vendor, device) = self.ids;
        write!(f, "{} [{vendor:04x}:{device:04x}]", self.address)
    }
}
