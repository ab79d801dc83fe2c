//! Every core runs, shares the allocators, sleeps and is woken.

use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use core::time::Duration;

use boot::log::info;
use boot::memory::Frames;
use boot::{System, cpu};

/// The core whose turn it is.
static TURN: AtomicUsize = AtomicUsize::new(0);
const LAPS: usize = 20;

pub fn all_run(system: &mut System) {
    assert_eq!(system.cores.len() + 1, cpu::count());
    for core in system.cores.drain(..) {
        let index = core.index();
        core.run(move || {
            assert_eq!(cpu::current(), index);
            take_part();
        });
    }
    take_part();
    wait_for_turn();
    info!("{} cores ran", cpu::count());
}

fn take_part() {
    allocate_beside_the_others();
    for _ in 0..LAPS {
        wait_for_turn();
        let next = (cpu::current() + 1) % cpu::count();
        TURN.store(next, SeqCst);
        cpu::wake(next);
    }
}

/// The limit is so long that a lost wake-up fails the test.
fn wait_for_turn() {
    while TURN.load(SeqCst) != cpu::current() {
        cpu::sleep(Duration::MAX);
    }
}

fn allocate_beside_the_others() {
    let mark = cpu::current() as u8;
    let blocks: Vec<_> = (1..200).map(|size| vec![mark; size * 5]).collect();
    let mut frames = Frames::zeroed(3).unwrap();
    frames.fill(mark);
    let mut bytes = blocks.iter().flatten().chain(frames.iter());
    assert!(bytes.all(|&byte| byte == mark));
}
