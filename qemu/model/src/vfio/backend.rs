//! One guest's session with a function.
//!
//! No method fails, because QEMU gives up on a server that answers with an error.

use std::fs::File;
use std::io;

use erdma::abi::register::MAX_VECTORS;
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, ServerBackend};
use vm_memory::{FileOffset, MmapRegion};

use super::pci::ConfigSpace;
use crate::Adapter;
use crate::device::Device;

pub(super) struct Backend<'a> {
    adapter: &'a Adapter,
    config: ConfigSpace,
}

impl<'a> Backend<'a> {
    pub fn new(adapter: &'a Adapter) -> Self {
        let config = ConfigSpace::new();
        let backend = Self { adapter, config };
        backend.follow_config();
        backend
    }

    fn follow_config(&self) {
        self.adapter.with(|device| {
            device.bus_master = self.config.is_bus_master();
            device.msix_enabled = self.config.is_msix_enabled();
        });
    }
}

/// A guest that dies unmaps nothing.
impl Drop for Backend<'_> {
    fn drop(&mut self) {
        self.adapter.disturb(|device| {
            device.reset();
            device.memory = Default::default();
            device.interrupts = Default::default();
        });
    }
}

impl ServerBackend for Backend<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let offset = offset as usize;
        match region {
            VFIO_PCI_BAR0_REGION_INDEX => self.adapter.with(|device| device.read(offset, data)),
            VFIO_PCI_CONFIG_REGION_INDEX => self.config.read(offset, data),
            _ => {}
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        match region {
            VFIO_PCI_BAR0_REGION_INDEX => self.adapter.write(offset as usize, data),
            VFIO_PCI_CONFIG_REGION_INDEX => {
                self.config.write(offset as usize, data);
                self.follow_config();
            }
            _ => {}
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs come read-only or without a file, and no DMA has any business there.
        let Some(file) = file.filter(|_| flags.contains(DmaMapFlags::READ_WRITE)) else {
            return Ok(());
        };
        match MmapRegion::from_file(FileOffset::new(file, offset), size as usize) {
            Ok(map) => self.adapter.with(|device| device.memory.map(address, map)),
            Err(error) => eprintln!("erdma-model: cannot map memory at {address:#x}: {error}"),
        }
        Ok(())
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let everything = flags.contains(DmaUnmapFlags::UNMAP_ALL);
        let (address, size) = if everything {
            (0, u64::MAX)
        } else {
            (address, size)
        };
        self.adapter
            .with(|device| device.memory.unmap(address, size));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.adapter.disturb(Device::reset);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        _flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX {
            return Ok(());
        }
        // A count of zero turns MSI-X off. A vector without a file is unassigned.
        let count = if count == 0 {
            MAX_VECTORS
        } else {
            count as usize
        };
        let mut files = files.into_iter();
        self.adapter.with(|device| {
            for vector in (start as usize..MAX_VECTORS).take(count) {
                device.interrupts.assign(vector, files.next());
            }
        });
        Ok(())
    }
}
