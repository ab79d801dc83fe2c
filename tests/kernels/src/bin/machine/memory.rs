//! The frame allocator and the heap, on the machine's real memory map.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use boot::log::info;
use boot::memory::{FRAME_SIZE, free_frames, set_heap_reserve};
use boot::{System, erdma::Bar0, pci::Function};
use erdma::Machine;

use crate::devices::NVME;

const RESERVE: usize = 16;

/// Takes all but the heap's reserve, marks both ends of each run with its address, and finds every mark again.
///
/// It goes through the machine trait, which does not zero frames: the host need not back 8 GiB.
pub fn every_frame_is_distinct(system: &mut System) {
    let is_disk = |it: &mut Function| it.class() == NVME;
    let disk = system.pci.extract_if(.., is_disk).next().unwrap();
    // SAFETY: no driver gets it: only its frames are used.
    let machine = unsafe { Bar0::new(disk) }.unwrap();
    let mut runs = Vec::with_capacity(4096);
    set_heap_reserve(RESERVE);
    let before = free_frames();
    for count in [16384, 512, 16, 1] {
        runs.extend(core::iter::from_fn(|| machine.allocate(count)));
    }
    assert_eq!(free_frames(), RESERVE);
    drop(core::hint::black_box(vec![1_u8; RESERVE / 2 * FRAME_SIZE]));

    let ends = runs.iter().flat_map(|run| {
        let offsets = [0, run.count * FRAME_SIZE - size_of::<usize>()];
        offsets.map(|offset| run.cpu.as_ptr().wrapping_add(offset).cast::<usize>())
    });
    let top = ends.clone().max().unwrap().addr();
    // SAFETY: each end lies in a run that is ours until it is released.
    unsafe {
        ends.clone().for_each(|end| end.write_volatile(end.addr()));
        assert!(ends.clone().all(|end| end.read_volatile() == end.addr()));
        runs.iter().for_each(|&run| machine.release(run));
    }
    assert_eq!(free_frames(), before);
    info!("frames reach {} MiB", top >> 20);
}

pub fn heap_grows_from_scattered_frames() {
    let held = test_kernels::fragment_memory();

    let large: Vec<u32> = (0..200 * FRAME_SIZE as u32 / 4).collect();
    let mut small: Vec<_> = (0..30_000_u32).map(|n| Some(Box::new([n; 3]))).collect();
    small.iter_mut().step_by(2).for_each(|block| *block = None);
    let medium: Vec<_> = (0..500).map(|n| vec![n as u8; 600 + n]).collect();

    assert!(large.iter().zip(0..).all(|(&value, n)| value == n));
    let mut kept = small.iter().flatten().zip((1..).step_by(2));
    assert!(kept.all(|(block, n)| **block == [n; 3]));
    let mut numbered = medium.iter().enumerate();
    assert!(numbered.all(|(n, block)| block.iter().all(|&byte| byte == n as u8)));

    let starts_line = |address: usize| address.is_multiple_of(64);
    assert!((small.iter().flatten()).all(|block| starts_line(block.as_ptr().addr())));
    assert!(
        medium
            .iter()
            .all(|block| starts_line(block.as_ptr().addr()))
    );

    let free = free_frames();
    assert!(Vec::<u8>::new().try_reserve(1 << 40).is_err());
    assert_eq!(free_frames(), free, "a refused request took frames");
    drop(held);
    info!("the heap grew");
}
