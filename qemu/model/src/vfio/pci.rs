//! The function as PCI shows it: configuration space, BARs and MSI-X.

use erdma::abi::register::{DEVICE_ID, MAX_VECTORS, VENDOR_ID};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_BAR2_REGION_INDEX,
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{IrqInfo, ServerRegion};

use crate::device::BAR0_SIZE;

const CONFIG_SIZE: usize = 256;
/// QEMU itself serves the MSI-X table, at the start of BAR 2, and the pending bits.
const BAR2_SIZE: usize = 0x2000;
const PENDING_BITS_OFFSET: u32 = 0x1000;

const IDENTITY: usize = 0x00;
const COMMAND: usize = 0x04;
const CLASS: usize = 0x08;
const BAR0: usize = 0x10;
const BAR2: usize = 0x18;
const CAPABILITIES: usize = 0x34;
const MSIX: usize = 0x40;

const COMMAND_MEMORY: u32 = 1 << 1;
const COMMAND_BUS_MASTER: u32 = 1 << 2;
const COMMAND_NO_INTX: u32 = 1 << 10;
const STATUS_HAS_CAPABILITIES: u32 = 1 << 20;
const CLASS_OTHER_NETWORK: u32 = 0x0280 << 16;
const BAR_64_BIT: u32 = 0b100;
const MSIX_ID: u32 = 0x11;
const MSIX_ENABLE_AND_MASK: u32 = 0b11 << 30;
const MSIX_ENABLE_IN_LAST_BYTE: u8 = 1 << 7;

/// Each word that is not constant zero: its offset, its value at reset, and its writable bits.
const WORDS: [(usize, u32, u32); 11] = [
    (IDENTITY, (DEVICE_ID as u32) << 16 | VENDOR_ID as u32, 0),
    (
        COMMAND,
        STATUS_HAS_CAPABILITIES,
        COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_NO_INTX,
    ),
    (CLASS, CLASS_OTHER_NETWORK, 0),
    (BAR0, BAR_64_BIT, !(BAR0_SIZE as u32 - 1)),
    (BAR0 + 4, 0, !0),
    (BAR2, BAR_64_BIT, !(BAR2_SIZE as u32 - 1)),
    (BAR2 + 4, 0, !0),
    (CAPABILITIES, MSIX as u32, 0),
    (
        MSIX,
        (MAX_VECTORS as u32 - 1) << 16 | MSIX_ID,
        MSIX_ENABLE_AND_MASK,
    ),
    (MSIX + 4, VFIO_PCI_BAR2_REGION_INDEX, 0),
    (
        MSIX + 8,
        PENDING_BITS_OFFSET | VFIO_PCI_BAR2_REGION_INDEX,
        0,
    ),
];

pub(super) struct ConfigSpace {
    bytes: [u8; CONFIG_SIZE],
    writable: [u8; CONFIG_SIZE],
}

impl ConfigSpace {
    pub fn new() -> Self {
        let (mut bytes, mut writable) = ([0; CONFIG_SIZE], [0; CONFIG_SIZE]);
        for (offset, value, mask) in WORDS {
            bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
            writable[offset..][..4].copy_from_slice(&mask.to_le_bytes());
        }
        Self { bytes, writable }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        for (to, from) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *to = *from;
        }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let targets = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), new) in targets.zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }

    pub fn is_bus_master(&self) -> bool {
        u32::from(self.bytes[COMMAND]) & COMMAND_BUS_MASTER != 0
    }

    pub fn is_msix_enabled(&self) -> bool {
        self.bytes[MSIX + 3] & MSIX_ENABLE_IN_LAST_BYTE != 0
    }
}

/// No region can be mapped, so every doorbell arrives as a message.
pub(super) fn regions() -> Vec<ServerRegion> {
    let region = |index| {
        let size = match index {
            VFIO_PCI_BAR0_REGION_INDEX => BAR0_SIZE,
            VFIO_PCI_BAR2_REGION_INDEX => BAR2_SIZE,
            VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE,
            _ => 0,
        };
        let flags = match size {
            0 => 0,
            _ => VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE,
        };
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags,
            index,
            size: size as u64,
            ..Default::default()
        };
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    };
    (0..VFIO_PCI_NUM_REGIONS).map(region).collect()
}

pub(super) fn irqs() -> Vec<IrqInfo> {
    let irq = |index| {
        let (flags, count) = match index {
            VFIO_PCI_MSIX_IRQ_INDEX => (VFIO_IRQ_INFO_EVENTFD, MAX_VECTORS as u32),
            _ => (0, 0),
        };
        IrqInfo {
            index,
            flags,
            count,
        }
    };
    (0..VFIO_PCI_NUM_IRQS).map(irq).collect()
}
