//! The boot core's way from the loader to the kernel's main function.
#![allow(unsafe_code)]

mod entry;
pub(crate) mod loader;
pub mod mem;
pub(crate) mod mistakes;
pub(crate) mod testing;
pub(crate) mod verdict;

use alloc::vec::Vec;

use crate::{clock, console, cpu, failure, memory, pci, platform, power};
use loader::Handover;

/// What the kernel's main function is given. Each core and PCI function has one owner.
#[derive(Debug)]
#[non_exhaustive]
pub struct System {
    /// The command line from the loader. It is empty if there is none, or if it is not UTF-8.
    pub command_line: &'static str,
    /// The files that the loader put in memory, in its order.
    pub modules: Vec<Module>,
    /// Every core but the one that runs the main function. They sleep until given work.
    pub cores: Vec<cpu::Core>,
    /// Every PCI function except PCI-to-PCI bridges, in address order.
    pub pci: Vec<pci::Function>,
}

impl System {
    /// The value of the first `name=value` word on the command line.
    ///
    /// ```no_run
    /// # fn run(system: boot::System) {
    /// let serves = system.argument("role") == Some("server");
    /// # }
    /// ```
    pub fn argument(&self, name: &str) -> Option<&'static str> {
        let mut words = self.command_line.split_ascii_whitespace();
        words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
}

/// A file that the loader put in memory: QEMU's `-initrd`, or GRUB's `module2`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Module {
    /// The words after the file's name in GRUB. QEMU gives none.
    pub command_line: &'static str,
    /// The file's contents.
    pub data: &'static [u8],
}

/// The kernel's choices, as `entry!` records them.
pub struct Kernel {
    /// Runs the main function, and tells whether it passed.
    pub main: fn(System) -> bool,
    /// Runs after a panic or an exception has been printed.
    pub on_panic: fn() -> !,
}

/// The first Rust code.
///
/// # Safety
///
/// Only the entry code calls this, once, with the loader's EAX and EBX, and with the first
/// 4 GiB mapped at their own addresses.
pub unsafe extern "C" fn start(magic: u32, information: u32, kernel: &'static Kernel) -> ! {
    clock::mark_start();
    cpu::adopt_slot(0);
    failure::set_action(kernel.on_panic);
    console::init();

    // SAFETY: these are the loader's registers, and its memory is mapped and untouched.
    let handover = unsafe { Handover::read(magic, information) };
    // SAFETY: this is the only call, and the entry code's page tables are still in use.
    unsafe { memory::init(&handover) };
    console::add_screen(handover.framebuffer);

    let stacks = cpu::Stacks::for_core(0);
    let top = stacks.main.top();
    memory::stack::switch(top, move || {
        cpu::install_tables(&stacks);
        power::exit((kernel.main)(discover(handover)))
    })
}

fn discover(handover: Handover) -> System {
    let platform = platform::init(handover.rsdp);
    cpu::apic::init();
    clock::calibrate(platform.pm_timer);
    System {
        command_line: handover.command_line,
        modules: handover.modules.to_vec(),
        cores: cpu::smp::start_all(&platform.apic_ids, handover.low_page()),
        pci: pci::enumerate(&platform.ecam),
    }
}
