//! The two register layouts of virtio on PCI (virtio 1.2, sections 4.1.4.3 and 4.1.4.10).

use core::time::Duration;

use virtio_drivers::transport::DeviceStatus;
use x86_64::instructions::port::{PortRead, PortWrite};

use super::Error;
use super::ring::Layout;
use crate::clock;
use crate::memory::FRAME_SIZE;
use crate::pci::{self, Function, Ports, Registers, Word};

/// A disk finishes its requests before it resets.
const RESET_LIMIT: Duration = Duration::from_secs(5);

mod capability {
    pub const VENDOR_SPECIFIC: u8 = 0x09;
    pub const COMMON: u8 = 1;
    pub const NOTIFY: u8 = 2;
    pub const DEVICE: u8 = 4;
    pub const BAR: u16 = 4;
    pub const OFFSET: u16 = 8;
    pub const LENGTH: u16 = 12;
    pub const NOTIFY_STRIDE: u16 = 16;
}

mod modern {
    pub const DEVICE_FEATURE_SELECT: usize = 0x00;
    pub const DEVICE_FEATURE: usize = 0x04;
    pub const DRIVER_FEATURE_SELECT: usize = 0x08;
    pub const DRIVER_FEATURE: usize = 0x0c;
    pub const STATUS: usize = 0x14;
    pub const QUEUE_SELECT: usize = 0x16;
    pub const QUEUE_SIZE: usize = 0x18;
    pub const QUEUE_ENABLE: usize = 0x1c;
    pub const QUEUE_NOTIFY_OFFSET: usize = 0x1e;
    pub const QUEUE_DESCRIPTORS: usize = 0x20;
    pub const QUEUE_AVAILABLE: usize = 0x28;
    pub const QUEUE_USED: usize = 0x30;
}

mod legacy {
    pub const DEVICE_FEATURES: usize = 0x00;
    pub const DRIVER_FEATURES: usize = 0x04;
    pub const QUEUE_FRAME: usize = 0x08;
    pub const QUEUE_SIZE: usize = 0x0c;
    pub const QUEUE_SELECT: usize = 0x0e;
    pub const QUEUE_NOTIFY: usize = 0x10;
    pub const STATUS: usize = 0x12;
    /// Where the device's own configuration starts while MSI-X is off.
    pub const CONFIG: usize = 0x14;
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Interface {
    Modern {
        common: Registers,
        notify: Registers,
        notify_stride: usize,
        config: Registers,
    },
    Legacy(Window),
}

/// A legacy device's BAR 0. The specification asks for ports, but Linux takes memory too.
#[derive(Clone, Copy, Debug)]
pub(super) enum Window {
    Ports(Ports),
    Memory(Registers),
}

impl Window {
    fn of(function: &mut Function) -> Result<Self, pci::Error> {
        // An earlier kernel may have left it on, which moves the device's own configuration.
        function.disable_msix();
        match function.io_bar(0) {
            Err(pci::Error::NoBar(_)) => function.memory_bar(0).map(Self::Memory),
            ports => ports.map(Self::Ports),
        }
    }

    fn read<T: Word + PortRead>(&self, offset: usize) -> T {
        match self {
            Self::Ports(ports) => ports.read(offset),
            Self::Memory(registers) => registers.read(offset),
        }
    }

    /// # Safety
    ///
    /// As for [`Registers::write`].
    unsafe fn write<T: Word + PortWrite>(&self, offset: usize, value: T) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Ports(ports) => ports.write(offset, value),
                Self::Memory(registers) => registers.write(offset, value),
            }
        }
    }
}

/// Where one queue is notified.
#[derive(Clone, Copy, Debug)]
pub(super) enum Doorbell {
    Modern(Registers),
    Legacy(Window),
}

impl Doorbell {
    pub fn ring(&self, queue: u16) {
        // SAFETY: this only makes the device look at a ring that it was given before.
        unsafe {
            match self {
                Self::Modern(register) => register.write(0, queue),
                Self::Legacy(window) => window.write(legacy::QUEUE_NOTIFY, queue),
            }
        }
    }
}

impl Interface {
    /// The modern interface if the function has it, else the legacy one.
    pub fn find(function: &mut Function) -> Result<Self, Error> {
        let common = structure(function, capability::COMMON)?;
        let notify = structure(function, capability::NOTIFY)?;
        let (Some((common, _)), Some((notify, at))) = (common, notify) else {
            return Ok(Self::Legacy(Window::of(function)?));
        };
        let config = structure(function, capability::DEVICE)?;
        Ok(Self::Modern {
            common,
            notify,
            notify_stride: function.read_config(at + capability::NOTIFY_STRIDE) as usize,
            config: config.map_or(Registers::EMPTY, |(config, _)| config),
        })
    }

    pub fn status(&self) -> DeviceStatus {
        let bits: u8 = match self {
            Self::Modern { common, .. } => common.read(modern::STATUS),
            Self::Legacy(window) => window.read(legacy::STATUS),
        };
        DeviceStatus::from_bits_retain(bits.into())
    }

    pub fn set_status(&self, status: DeviceStatus) {
        let bits = status.bits() as u8;
        // SAFETY: the status names no memory.
        unsafe {
            match self {
                Self::Modern { common, .. } => common.write(modern::STATUS, bits),
                Self::Legacy(window) => window.write(legacy::STATUS, bits),
            }
        }
    }

    /// Once this has succeeded, the device touches no memory.
    pub fn reset(&self) -> Result<(), Error> {
        self.set_status(DeviceStatus::empty());
        let done = clock::wait_until(RESET_LIMIT, || self.status().is_empty());
        done.then_some(()).ok_or(Error::ResetTimedOut)
    }

    /// Accepts those of `wanted` that the device offers, and returns them.
    pub fn negotiate(&self, wanted: u64) -> u64 {
        // SAFETY: features name no memory.
        unsafe {
            match self {
                Self::Modern { common, .. } => (0..2_u32).fold(0, |features, half| {
                    common.write(modern::DEVICE_FEATURE_SELECT, half);
                    let offered: u32 = common.read(modern::DEVICE_FEATURE);
                    let agreed = offered & (wanted >> (32 * half)) as u32;
                    common.write(modern::DRIVER_FEATURE_SELECT, half);
                    common.write(modern::DRIVER_FEATURE, agreed);
                    features | u64::from(agreed) << (32 * half)
                }),
                Self::Legacy(window) => {
                    let agreed = window.read::<u32>(legacy::DEVICE_FEATURES) & wanted as u32;
                    window.write(legacy::DRIVER_FEATURES, agreed);
                    agreed.into()
                }
            }
        }
    }

    /// Reads a field of the device's own configuration, at the width that the device expects:
    /// its own for up to 32 bits, two halves for 64, and bytes for an array such as a MAC.
    pub fn config<const N: usize>(&self, offset: usize) -> [u8; N] {
        let width = match N {
            2 => 2,
            4 | 8 => 4,
            _ => 1,
        };
        let mut field = [0; N];
        for (index, part) in field.chunks_mut(width).enumerate() {
            let at = offset.saturating_add(index * width);
            match width {
                4 => part.copy_from_slice(&self.config_word::<u32>(at).to_le_bytes()),
                2 => part.copy_from_slice(&self.config_word::<u16>(at).to_le_bytes()),
                _ => part[0] = self.config_word(at),
            }
        }
        field
    }

    fn config_word<T: Word + PortRead>(&self, offset: usize) -> T {
        match self {
            Self::Modern { config, .. } => config.read(offset),
            Self::Legacy(window) => window.read(offset.saturating_add(legacy::CONFIG)),
        }
    }

    /// Selects an unused queue. Returns its size, which a legacy device dictates, and its doorbell.
    pub fn select_queue(&self, index: u16, limit: u16) -> Option<(u16, Doorbell)> {
        match *self {
            Self::Modern {
                common,
                notify,
                notify_stride,
                ..
            } => {
                // SAFETY: selecting a queue names no memory.
                unsafe { common.write(modern::QUEUE_SELECT, index) };
                let largest = common.read::<u16>(modern::QUEUE_SIZE).min(limit);
                let slot = usize::from(common.read::<u16>(modern::QUEUE_NOTIFY_OFFSET));
                let doorbell = notify.narrow(slot * notify_stride, size_of::<u16>())?;
                let unused = common.read::<u16>(modern::QUEUE_ENABLE) == 0;
                unused.then_some((1 << largest.checked_ilog2()?, Doorbell::Modern(doorbell)))
            }
            Self::Legacy(window) => {
                // SAFETY: as above.
                unsafe { window.write(legacy::QUEUE_SELECT, index) };
                let size: u16 = window.read(legacy::QUEUE_SIZE);
                let unused = window.read::<u32>(legacy::QUEUE_FRAME) == 0;
                (unused && size.is_power_of_two()).then_some((size, Doorbell::Legacy(window)))
            }
        }
    }

    /// Gives the selected queue its ring.
    ///
    /// # Safety
    ///
    /// A zeroed ring of that layout is at `address`, and stays there until the device is reset.
    pub unsafe fn enable_queue(&self, address: u64, layout: Layout) {
        let parts = [
            (modern::QUEUE_DESCRIPTORS, address),
            (modern::QUEUE_AVAILABLE, address + layout.available as u64),
            (modern::QUEUE_USED, address + layout.used as u64),
        ];
        // SAFETY: the caller lends the ring.
        unsafe {
            match self {
                Self::Modern { common, .. } => {
                    common.write(modern::QUEUE_SIZE, layout.size);
                    for (register, part) in parts {
                        common.write(register, part as u32);
                        common.write(register + 4, (part >> 32) as u32);
                    }
                    common.write(modern::QUEUE_ENABLE, 1_u16);
                }
                Self::Legacy(window) => {
                    window.write(legacy::QUEUE_FRAME, (address / FRAME_SIZE as u64) as u32);
                }
            }
        }
    }
}

/// The registers that a capability of this kind describes, and the capability's offset.
fn structure(function: &mut Function, kind: u8) -> Result<Option<(Registers, u16)>, Error> {
    let found = function.capabilities().find(|&(id, at)| {
        id == capability::VENDOR_SPECIFIC && function.read_config(at).to_le_bytes()[3] == kind
    });
    let Some((_, at)) = found else {
        return Ok(None);
    };
    let [bar, offset, length] = [capability::BAR, capability::OFFSET, capability::LENGTH]
        .map(|field| function.read_config(at + field));
    let bar = function.memory_bar(bar as u8)?;
    let registers = bar.narrow(offset as usize, length as usize);
    Ok(registers.map(|registers| (registers, at)))
}

/// QEMU cannot present a legacy device with a memory BAR.
#[cfg(test)]
mod tests {
    use super::*;

    fn registers(words: &[(usize, u32)]) -> Registers {
        let registers = Registers::over(vec![0; 32].leak());
        for &(offset, value) in words {
            // SAFETY: there is no device.
            unsafe { registers.write(offset, value) };
        }
        registers
    }

    #[test]
    fn a_legacy_device_may_have_a_memory_bar_and_msix_left_on() {
        const MSIX_ON: u32 = 1 << 31;
        let (has_capabilities, bar, first) = ((0x04, 1 << 20), (0x10, 0xfe00_0000), (0x34, 0x40));
        let space = registers(&[has_capabilities, bar, first, (0x40, MSIX_ON | 0x11)]);
        // A test has no page tables, so it gets only as far as mapping the BAR.
        let found = Interface::find(&mut Function::over(space));
        assert_eq!(found.err(), Some(pci::Error::Unmappable(0).into()));
        assert_eq!(space.read::<u32>(0x40), 0x11);
    }

    #[test]
    fn the_legacy_registers_work_in_memory() {
        let mac = [(0x14, 0x0403_0201), (0x18, 0x0605)];
        let bar = registers(&[(0x00, 0b0110), (0x0c, 256), mac[0], mac[1]]);
        let interface = Interface::Legacy(Window::Memory(bar));
        assert_eq!(interface.negotiate(0b0011), 0b0010);
        assert_eq!(interface.config(0), [1, 2, 3, 4, 5, 6]);
        let (size, doorbell) = interface.select_queue(3, 16).unwrap();
        // SAFETY: there is no device.
        unsafe { interface.enable_queue(0x7000, Layout::new(size)) };
        doorbell.ring(3);
        interface.set_status(DeviceStatus::DRIVER_OK);
        let written = [0x04, 0x08, 0x0c, 0x10].map(|it| bar.read::<u32>(it));
        assert_eq!(written, [0b0010, 7, 3 << 16 | 256, 4 << 16 | 3]);
    }
}
