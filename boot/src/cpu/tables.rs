//! Each core's stacks and descriptor tables.

use alloc::boxed::Box;

use x86_64::VirtAddr;
use x86_64::instructions::tables::{lidt, load_tss};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::{Entry, HandlerFunc};
use x86_64::structures::tss::TaskStateSegment;

use super::traps::{self, NON_MASKABLE};
use crate::memory::stack::Stack;

const FIRST_CORE_STACK: u64 = 256 << 10;
const OTHER_CORE_STACK: u64 = 128 << 10;
const HANDLER_STACK: u64 = 16 << 10;

// Every vector has a stack apart from the main one, which may have overflowed, and whose red
// zone compiled code uses. A non-maskable interrupt can arrive inside any other handler.
const TRAP_STACK_INDEX: u16 = 0;
const NON_MASKABLE_STACK_INDEX: u16 = 1;

type InterruptTable = [Entry<HandlerFunc>; 256];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stacks {
    pub main: Stack,
    trap: Stack,
    non_maskable: Stack,
}

impl Stacks {
    /// That core's stacks, which are allocated by the first call.
    pub fn for_core(core: usize) -> Self {
        *super::slot(core).stacks.call_once(|| Self {
            main: Stack::new(match core {
                0 => FIRST_CORE_STACK,
                _ => OTHER_CORE_STACK,
            }),
            trap: Stack::new(HANDLER_STACK),
            non_maskable: Stack::new(HANDLER_STACK),
        })
    }
}

/// Loads the calling core's descriptor tables. Exceptions are reported from here on.
pub(crate) fn install(stacks: &Stacks) {
    static INTERRUPT_TABLE: spin::Once<InterruptTable> = spin::Once::new();

    let mut task = TaskStateSegment::new();
    task.interrupt_stack_table[usize::from(TRAP_STACK_INDEX)] = VirtAddr::new(stacks.trap.top());
    task.interrupt_stack_table[usize::from(NON_MASKABLE_STACK_INDEX)] =
        VirtAddr::new(stacks.non_maskable.top());

    // Code and data have the selectors that the entry code loaded.
    let segments = Box::leak(Box::new(GlobalDescriptorTable::new()));
    segments.append(Descriptor::kernel_code_segment());
    segments.append(Descriptor::kernel_data_segment());
    let task = segments.append(Descriptor::tss_segment(Box::leak(Box::new(task))));
    segments.load();

    let interrupts = INTERRUPT_TABLE.call_once(|| core::array::from_fn(|n| gate(n as u8)));
    // SAFETY: both tables are valid and live for ever.
    unsafe {
        load_tss(task);
        lidt(&DescriptorTablePointer {
            limit: size_of::<InterruptTable>() as u16 - 1,
            base: VirtAddr::from_ptr(interrupts),
        });
    }
}

fn gate(vector: u8) -> Entry<HandlerFunc> {
    let stack = match vector {
        NON_MASKABLE => NON_MASKABLE_STACK_INDEX,
        _ => TRAP_STACK_INDEX,
    };
    let mut gate = Entry::missing();
    // SAFETY: the stub is made for this vector, and every core has both stacks.
    unsafe {
        gate.set_handler_addr(VirtAddr::new(traps::stub(vector)))
            .set_stack_index(stack);
    }
    gate
}
