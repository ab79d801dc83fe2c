//! Every core runs, shares the allocators, sleeps, is woken and is joined.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use core::time::Duration;

use boot::cpu::Core;
use boot::log::info;
use boot::memory::Frames;
use boot::{System, clock, cpu};
use test_kernels::wait_until;

/// The core whose turn it is.
static TURN: AtomicUsize = AtomicUsize::new(0);
const LAPS: usize = 20;

pub fn all_run(system: &mut System) {
    assert_eq!(system.cores.len() + 1, cpu::count());
    system.cores = system.cores.drain(..).map(join_again_and_again).collect();
    join_from_another_core(system);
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

/// The work ends now before the join and now after it. A lost wake-up would hang.
fn join_again_and_again(mut core: Core) -> Core {
    for lap in 0..LAPS {
        let gate = Arc::new(AtomicBool::new(false));
        let worker = core.spawn({
            let gate = Arc::clone(&gate);
            move || {
                wait_until(|| gate.load(SeqCst));
                (lap, cpu::current())
            }
        });
        assert!(!worker.is_finished());
        gate.store(true, SeqCst);
        if lap % 2 == 0 {
            wait_until(|| worker.is_finished());
        }
        let result;
        (core, result) = worker.join();
        assert_eq!(result, (lap, core.index()));
    }
    core
}

fn join_from_another_core(system: &mut System) {
    if system.cores.len() >= 2 {
        let worker = (system.cores.remove(0)).spawn(|| clock::delay(Duration::from_millis(50)));
        let (second, (first, ())) = system.cores.remove(0).spawn(|| worker.join()).join();
        system.cores.extend([first, second]);
    }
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
