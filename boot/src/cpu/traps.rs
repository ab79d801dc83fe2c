//! The code that every interrupt and exception enters.

use core::arch::naked_asm;
use core::mem::offset_of;

use super::{Slot, dump};
use crate::{failure, watchdog};

pub(super) const NON_MASKABLE: u8 = 2;
/// The exceptions for which the CPU pushes an error code, as a bit for each vector.
const WITH_ERROR_CODE: u32 = 0x6022_7d00;
const HLT: u8 = 0xf4;
const STUB_SIZE: u64 = 32;

/// The interrupted code's state, as the CPU and the stubs leave it on the stack.
#[repr(C)]
pub(super) struct Trap {
    /// In the order of [`Trap::REGISTER_NAMES`].
    pub registers: [u64; 15],
    pub vector: u64,
    pub error_code: u64,
    pub rip: u64,
    _cs: u64,
    pub rflags: u64,
    pub rsp: u64,
}

impl Trap {
    pub const REGISTER_NAMES: [&str; 15] = [
        "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "r8", "r9", "r10", "r11", "r12", "r13",
        "r14", "r15",
    ];
}

/// The address at which `vector` enters.
pub(super) fn stub(vector: u8) -> u64 {
    (stubs as *const () as u64).next_multiple_of(STUB_SIZE) + u64::from(vector) * STUB_SIZE
}

/// An exception saves all registers and calls [`handle`]. An interrupt notes its vector for
/// `sleep`, and returns with interrupts off so that no second one overwrites the note.
#[unsafe(naked)]
unsafe extern "C" fn stubs() {
    naked_asm!(
        r"
        .set .Lvector, 0
        .rept 256
        .balign {stub_size}
        .if .Lvector < 32
            .if (({with_error_code} >> .Lvector) & 1) == 0
                pushq $0
            .endif
            pushq $.Lvector
            jmp 2f
        .else
            movl $.Lvector, %gs:{noted}
            jmp 3f
        .endif
        .set .Lvector, .Lvector + 1
        .endr

    3:  btrq $9, 16(%rsp)
        push %rax
        mov 8(%rsp), %rax
        cmpb ${hlt}, (%rax)             # still ahead, if a non-maskable interrupt came first
        jne 4f
        incq 8(%rsp)
    4:  pop %rax
        iretq

    2:  .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rbp, rdi, rsi, rdx, rcx, rbx, rax
        push %\register
        .endr
        mov %rsp, %rdi
        sub $512, %rsp
        fxsave64 (%rsp)
        cld
        call {handle}
        fxrstor64 (%rsp)
        add $512, %rsp
        .irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15
        pop %\register
        .endr
        add $16, %rsp
        iretq
        ",
        stub_size = const STUB_SIZE,
        with_error_code = const WITH_ERROR_CODE,
        hlt = const HLT,
        noted = const offset_of!(Slot, vector),
        handle = sym handle,
        options(att_syntax),
    )
}

/// Returns only from the watchdog's tick.
extern "C" fn handle(trap: &Trap) {
    if trap.vector != u64::from(NON_MASKABLE) {
        dump::exception(trap);
    }
    if failure::elsewhere() {
        super::halt();
    }
    match watchdog::on_interrupt() {
        watchdog::Finding::Healthy => {}
        watchdog::Finding::Stuck(time) => dump::stuck(trap, time),
        watchdog::Finding::NotOurs => dump::exception(trap),
    }
}
