//! What the loader says about the machine, in one form for PVH and Multiboot2.

use core::ffi::CStr;
use core::ops::Range;
use core::{ptr, slice};

use multiboot2::{BootInformation, FramebufferType, MemoryAreaType, TagHeader};
use pvh::start_info::MemmapType;
use pvh::start_info::reader::StartInfoReader;

use super::Module;
use crate::console::Framebuffer;
use crate::fatal;
use crate::memory::ranges::PageRanges;
use crate::memory::{FRAME_SIZE, image};

const MAX_MODULES: usize = 32;
/// Where a core can start in real mode. The BIOS keeps its data in the page below.
const REAL_MODE_MEMORY: Range<u64> = 0x1000..0xa_0000;

#[derive(Default)]
pub(crate) struct Handover {
    /// All usable RAM.
    pub ram: PageRanges,
    /// The pages that hold the loader's strings, tables and modules.
    pub lent: PageRanges,
    pub command_line: &'static str,
    pub modules: heapless::Vec<Module, MAX_MODULES>,
    /// The address of ACPI's root pointer.
    pub rsdp: Option<usize>,
    pub framebuffer: Option<Framebuffer>,
}

impl Handover {
    /// # Safety
    ///
    /// The arguments are the loader's EAX and EBX, and all that they lead to is mapped.
    pub unsafe fn read(magic: u32, information: u32) -> Self {
        let mut handover = Self::default();
        // SAFETY: the magic number tells which protocol `information` follows.
        let understood = unsafe {
            match magic {
                multiboot2::MAGIC => handover.read_multiboot2(information),
                _ => handover.read_pvh(information),
            }
        };
        if understood.is_none() || handover.ram.iter().next().is_none() {
            fatal("the loader gave no memory map; boot through PVH or Multiboot2");
        }
        handover
    }

    /// The RAM that nothing uses yet.
    pub fn unused_ram(&self) -> PageRanges {
        let mut unused = self.ram.clone();
        for range in self.lent.iter().chain([image::whole()]) {
            unused.remove(range);
        }
        unused
    }

    /// An unused page in which the other cores can start.
    pub fn low_page(&self) -> Option<u64> {
        self.unused_ram().find(FRAME_SIZE as u64, REAL_MODE_MEMORY)
    }

    unsafe fn read_pvh(&mut self, address: u32) -> Option<()> {
        // SAFETY: the caller vouches for the address.
        let information = unsafe { StartInfoReader::from_paddr_identity(address) }?;
        let areas = information.memmap().iter();
        self.add_ram(areas.map(|area| (area.addr, area.size, area.ty() == MemmapType::Ram)));
        let text = |text: Option<&'static CStr>| text?.to_str().ok();
        self.command_line = self.keep_text(text(information.cmdline()));
        for module in information.modlist() {
            self.add_module(module.as_slice(), text(module.cmdline()));
        }
        self.rsdp = Some(information.raw().rsdp_paddr as usize).filter(|&rsdp| rsdp != 0);
        Some(())
    }

    unsafe fn read_multiboot2(&mut self, address: u32) -> Option<()> {
        static INFORMATION: spin::Once<BootInformation<'static>> = spin::Once::new();
        // SAFETY: the caller vouches for the address, and the memory is kept from here on.
        let loaded = unsafe { BootInformation::load(address as usize as *const _) }.ok()?;
        let information = INFORMATION.call_once(|| loaded);
        self.keep(address.into(), information.total_size());

        let areas = information.memory_map_tag()?.memory_areas().iter();
        self.add_ram(areas.map(|area| {
            let usable = area.typ() == MemoryAreaType::Available;
            (area.start_address(), area.size(), usable)
        }));
        let command_line = information.command_line_tag();
        self.command_line = self.keep_text(command_line.and_then(|tag| tag.cmdline().ok()));
        for module in information.module_tags() {
            let start = module.start_address() as usize as *const u8;
            let data = match module.module_size() as usize {
                0 => &[],
                // SAFETY: the loader put the module there, and `add_module` keeps its pages.
                size => unsafe { slice::from_raw_parts(start, size) },
            };
            self.add_module(data, module.cmdline().ok());
        }

        // Each of these tags holds a copy of the root pointer.
        let new = information.rsdp_v2_tag().map(|t| ptr::from_ref(t).addr());
        let old = information.rsdp_v1_tag().map(|t| ptr::from_ref(t).addr());
        self.rsdp = new.or(old).map(|tag| tag + size_of::<TagHeader>());
        self.framebuffer = framebuffer(information);
        Some(())
    }

    /// Takes a map of (start, size, usable). Where entries overlap, the unusable one wins.
    pub fn add_ram(&mut self, areas: impl Iterator<Item = (u64, u64, bool)> + Clone) {
        for (start, size, _) in areas.clone().filter(|&(.., usable)| usable) {
            self.ram.add_within(start..start.saturating_add(size));
        }
        for (start, size, _) in areas.filter(|&(.., usable)| !usable) {
            self.ram.remove(start..start.saturating_add(size));
        }
    }

    fn add_module(&mut self, data: &'static [u8], command_line: Option<&'static str>) {
        self.keep(data.as_ptr() as u64, data.len());
        let command_line = self.keep_text(command_line);
        if self.modules.push(Module { command_line, data }).is_err() {
            fatal(format_args!(
                "too many boot modules; load at most {MAX_MODULES}"
            ));
        }
    }

    fn keep_text(&mut self, text: Option<&'static str>) -> &'static str {
        let text = text.unwrap_or_default();
        self.keep(text.as_ptr() as u64, text.len());
        text
    }

    fn keep(&mut self, start: u64, size: usize) {
        self.lent
            .add_around(start..start.saturating_add(size as u64));
    }
}

fn framebuffer(information: &BootInformation) -> Option<Framebuffer> {
    let tag = information.framebuffer_tag()?.ok()?;
    let direct_colour = matches!(tag.buffer_type(), Ok(FramebufferType::RGB { .. }));
    direct_colour.then(|| Framebuffer {
        address: tag.address(),
        pitch: tag.pitch() as usize,
        width: tag.width() as usize,
        height: tag.height() as usize,
        pixel_size: usize::from(tag.bpp()).div_ceil(8),
    })
}
