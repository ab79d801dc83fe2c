//! The least that runs Rust in QEMU: a heap, a clock, a console and an exit.
#![allow(unsafe_code)]

use core::fmt::{self, Display, Write};
use core::ops::Range;
use core::time::Duration;

use linked_list_allocator::LockedHeap;
use x86_64::instructions::port::Port;

/// Where the CPU finds physical address 0.
pub const WINDOW: usize = 0xffff_8000_0000_0000;
const HEAP_MEMORY: Range<usize> = 8 << 20..24 << 20;

const HPET_ENABLE: *mut u64 = (WINDOW + 0xfed0_0010) as *mut u64;
const HPET_COUNTER: *mut u64 = (WINDOW + 0xfed0_00f0) as *mut u64;
const HPET_NANOS_PER_TICK: u64 = 10;
const SERIAL_PORT: u16 = 0x3f8;
const EXIT_PORT: u16 = 0xf4;
const PASSED: u8 = 0x10;
const FAILED: u8 = 0x11;

core::arch::global_asm!(include_str!("entry.s"), start = sym start, options(att_syntax));

#[global_allocator]
static HEAP: LockedHeap = LockedHeap::empty();

extern "C" fn start() -> ! {
    // SAFETY: QEMU's machine has RAM that nothing else uses there, and this timer.
    unsafe {
        let bottom = (WINDOW + HEAP_MEMORY.start) as *mut u8;
        HEAP.lock().init(bottom, HEAP_MEMORY.len());
        HPET_ENABLE.write_volatile(1);
    }
    crate::main().unwrap();
    exit(PASSED)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    print(info);
    exit(FAILED)
}

fn exit(verdict: u8) -> ! {
    // SAFETY: the device only ends QEMU.
    unsafe { Port::new(EXIT_PORT).write(verdict) };
    loop {
        x86_64::instructions::hlt();
    }
}

pub fn now() -> Duration {
    // SAFETY: reading the counter has no effect.
    Duration::from_nanos(unsafe { HPET_COUNTER.read_volatile() } * HPET_NANOS_PER_TICK)
}

pub fn print(line: impl Display) {
    let _cannot_fail = writeln!(Serial, "{line}");
}

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            // SAFETY: the port only sends the byte.
            unsafe { Port::new(SERIAL_PORT).write(byte) };
        }
        Ok(())
    }
}
