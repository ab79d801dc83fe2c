//! Exceptions in words.

use core::arch::asm;
use core::fmt::{self, Display, Formatter};
use core::iter;
use core::time::Duration;

use x86_64::registers::control::Cr2;
use x86_64::structures::idt::{ExceptionVector, PageFaultErrorCode as Fault};

use super::traps::Trap;
use super::{Stacks, current};
use crate::memory::{FRAME_SIZE, image};
use crate::{Failure, console, failure};

const REGISTERS_IN_A_LINE: usize = 3;
/// Unoptimised code is deep, and its first callers are those that report the panic.
const MOST_CALLERS: usize = 32;
const MOST_LIKELY_CALLERS: usize = 12;
/// The place of RBP among a trap's registers.
const FRAME_POINTER: usize = 6;

pub(super) fn exception(trap: &Trap) -> ! {
    report(Failure::Panic, trap, fmt::from_fn(|f| describe(trap, f)))
}

pub(super) fn stuck(trap: &Trap, time: Duration) -> ! {
    report(
        Failure::Stuck,
        trap,
        format_args!("stuck for {:.1} s", time.as_secs_f32()),
    )
}

fn report(failure: Failure, trap: &Trap, cause: impl Display) -> ! {
    failure::crash(failure, format_args!("{cause}, at {:#x}", trap.rip), || {
        let general = Trap::REGISTER_NAMES.into_iter().zip(trap.registers);
        let special = [("rsp", trap.rsp), ("rip", trap.rip), ("flg", trap.rflags)];
        let all: heapless::Vec<_, 18> = general.chain(special).collect();
        for row in all.chunks(REGISTERS_IN_A_LINE) {
            console::private_line(fmt::from_fn(|f| {
                (row.iter()).try_for_each(|(name, value)| write!(f, "  {name:>3} {value:016x}"))
            }));
        }
        print_callers(trap.rsp, trap.registers[FRAME_POINTER]);
    })
}

/// Prints the callers of the calling function.
pub(crate) fn own_callers() {
    let (stack, frame);
    // SAFETY: this only reads two registers.
    unsafe { asm!("mov {}, rsp", "mov {}, rbp", out(reg) stack, out(reg) frame) };
    print_callers(stack, frame);
}

fn print_callers(stack: u64, frame: u64) {
    console::line(fmt::from_fn(|f| match cfg!(frame_pointers) {
        true => callers(frame, f),
        false => likely_callers(stack, f),
    }));
}

/// Each frame begins with the address of its caller's frame, and the address to return to.
fn callers(mut frame: u64, f: &mut Formatter) -> fmt::Result {
    f.write_str("  callers:")?;
    let stack = Stacks::for_core(current()).main;
    let addresses = iter::from_fn(|| {
        let mut words = stack.words_above(frame);
        frame = words.next()?;
        words.next().filter(|it| image::code().contains(it))
    });
    (addresses.take(MOST_CALLERS)).try_for_each(|address| write!(f, " {address:#x}"))
}

/// Without frame pointers, this lists the stack's words that point into the code.
fn likely_callers(stack: u64, f: &mut Formatter) -> fmt::Result {
    f.write_str("  likely callers:")?;
    let words = Stacks::for_core(current()).main.words_above(stack);
    // The code's first address is a round number, which stacks often hold.
    let addresses = words.filter(|word| image::code().contains(&word.wrapping_sub(1)));
    (addresses.take(MOST_LIKELY_CALLERS)).try_for_each(|address| write!(f, " {address:#x}"))
}

fn describe(trap: &Trap, f: &mut Formatter) -> fmt::Result {
    let name = match ExceptionVector::try_from(trap.vector as u8) {
        Ok(ExceptionVector::Page) => return describe_page_fault(trap, f),
        Ok(ExceptionVector::Division) => "division error",
        Ok(ExceptionVector::NonMaskableInterrupt) => "non-maskable interrupt",
        Ok(ExceptionVector::Breakpoint) => "breakpoint",
        Ok(ExceptionVector::InvalidOpcode) => "invalid instruction",
        Ok(ExceptionVector::Double) => "double fault",
        Ok(ExceptionVector::Stack) => "stack fault",
        Ok(ExceptionVector::GeneralProtection) => "general protection fault",
        Ok(ExceptionVector::MachineCheck) => "machine check",
        _ => "exception",
    };
    let (vector, code) = (trap.vector, trap.error_code);
    write!(f, "{name} (vector {vector}, error code {code:#x})")
}

fn describe_page_fault(trap: &Trap, f: &mut Formatter) -> fmt::Result {
    let address = Cr2::read_raw();
    let fault = Fault::from_bits_retain(trap.error_code);
    let access = if fault.contains(Fault::INSTRUCTION_FETCH) {
        "jump to"
    } else if fault.contains(Fault::CAUSED_BY_WRITE) {
        "write to"
    } else {
        "read of"
    };
    let place = if Stacks::for_core(current()).main.guards(address) {
        "stack overflow into the guard page"
    } else if address < FRAME_SIZE as u64 {
        "null pointer"
    } else if image::code().contains(&address) {
        "code is read-only"
    } else if image::constants().contains(&address) {
        "constant data"
    } else if fault.contains(Fault::PROTECTION_VIOLATION) {
        "data is not executable"
    } else {
        "not mapped"
    };
    write!(f, "page fault: {access} {address:#x} ({place})")
}
