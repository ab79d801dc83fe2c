//! Ways to crash, to see each reported.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::vec;
use core::arch::asm;
use core::hint::black_box;
use core::time::Duration;

use boot::{System, clock, watchdog};

const WATCHDOG_LIMIT: Duration = Duration::from_secs(2);

/// Causes the named fault, on the last core that has no work yet or else on this one.
pub fn cause(name: &str, system: &mut System) -> Result<(), &'static str> {
    let fault: fn() = match name {
        "overflow" => || _ = recurse(0),
        "write-code" => write_to_code,
        "run-data" => run_data,
        "panic" => || panic!("two\nlines"),
        "exhaust" => || _ = black_box(vec![1_u8; 1 << 30]),
        "hang" => hang,
        "watched" => stay_watched,
        _ => return Err("no such step"),
    };
    match system.cores.pop() {
        Some(core) => core.run(fault),
        None => fault(),
    }
    clock::delay(Duration::from_secs(60));
    Err("the fault went unnoticed")
}

fn recurse(depth: u64) -> u64 {
    match black_box(depth) {
        u64::MAX => 0,
        _ => black_box(recurse(depth + 1)),
    }
}

fn write_to_code() {
    // SAFETY: the page is read-only, so this faults and changes nothing.
    unsafe { asm!("mov byte ptr [{}], 0", in(reg) write_to_code as fn()) };
}

fn run_data() {
    const RETURN: u8 = 0xc3;
    let code = Box::new(RETURN);
    // SAFETY: the page is not executable, so this faults. If it ran, it would only return.
    unsafe { asm!("call {}", in(reg) &raw const *code) };
}

/// Feeds the watchdog for longer than its limit, and then stops.
fn hang() {
    watchdog::start(WATCHDOG_LIMIT);
    for _ in 0..25 {
        watchdog::feed();
        clock::delay(WATCHDOG_LIMIT / 20);
    }
    boot::log::info!("hanging");
    loop {
        black_box(());
    }
}

/// Feeds the watchdog for good, so that only something from outside can end the run.
fn stay_watched() {
    watchdog::start(WATCHDOG_LIMIT);
    for turn in 0.. {
        watchdog::feed();
        clock::delay(WATCHDOG_LIMIT / 20);
        if turn == 5 {
            boot::log::info!("watched");
        }
    }
}
