//! Runs what this crate parses on any bytes, in an ordinary process. Not part of the API.
//!
//! Each function panics only if the parser breaks a promise.
#![allow(unsafe_code)]

use alloc::collections::BTreeMap;
use alloc::vec;
use core::ptr::NonNull;

use crate::memory::FRAME_SIZE;
use crate::start::loader::Handover;
use crate::virtio::Buffer;
use crate::virtio::ring::{Layout, Ring};

/// The search for the power-off values in AML.
pub fn aml(bytes: &[u8]) {
    if crate::platform::power_off_types(bytes).is_some() {
        assert!(bytes.windows(4).any(|name| name == b"_S5_"));
    }
}

/// A loader's memory map, as entries of a start, a size and a byte that is odd if it is usable.
pub fn memory_map(bytes: &[u8]) {
    let areas = bytes.as_chunks::<17>().0.iter().map(|entry| {
        let number = |at: usize| u64::from_le_bytes(core::array::from_fn(|byte| entry[at + byte]));
        (number(0), number(8), entry[16] & 1 != 0)
    });
    let mut handover = Handover::default();
    handover.add_ram(areas.clone());
    for ram in handover.ram.iter() {
        assert!(!ram.is_empty() && (ram.start | ram.end).is_multiple_of(FRAME_SIZE as u64));
        for (start, size, _) in areas
            .clone()
            .filter(|&(_, size, usable)| !usable && size != 0)
        {
            assert!(ram.end <= start || start.saturating_add(size) <= ram.start);
        }
    }
}

/// The list of capabilities in a function's configuration space.
pub fn pci_capabilities(bytes: &[u8]) {
    let read = |offset: u16| {
        assert!(offset < 256 && offset.is_multiple_of(4));
        let word = bytes.as_chunks().0.get(usize::from(offset / 4));
        word.copied().map_or(u32::MAX, u32::from_le_bytes)
    };
    assert!(crate::pci::walk_capabilities(read).count() <= 256 / 4);
}

/// A virtio ring whose device writes anything anywhere in it. Each three bytes are one step.
pub fn virtio_ring(bytes: &[u8]) {
    const SIZE: u16 = 8;
    let layout = Layout::new(SIZE);
    let mut memory = vec![0_u128; layout.frames * FRAME_SIZE / size_of::<u128>()];
    let memory = NonNull::from(&mut memory[..]).cast::<u8>();
    // SAFETY: the memory is zeroed, large enough and outlives the ring. No device needs it aligned.
    let mut ring = unsafe { Ring::new(memory, layout) };
    // SAFETY: each offset below is within the layout.
    let scribble = |offset: usize, value| unsafe { memory.add(offset).write(value) };
    let mut held = BTreeMap::new();
    for &[step, place, value] in bytes.as_chunks().0 {
        let place = usize::from(place);
        match step % 8 {
            0 | 1 => {
                let count = u16::from(value % 4);
                if let Some(id) = ring.push((0..count).map(|_| Buffer::readable(0, 1))) {
                    assert!(id < SIZE && held.insert(id, count).is_none());
                }
                ring.publish();
            }
            2 => scribble(place, value),
            3 => scribble(layout.used + place % 72, value),
            4 => scribble(layout.used + 4 + 8 * (place % 8), value % 9),
            5 => scribble(layout.used + 2, value),
            6 if value == 0 => {
                ring.clear();
                held.clear();
            }
            _ => {
                if let Ok(Some(used)) = ring.pop() {
                    assert!(held.remove(&used.id).is_some());
                }
            }
        }
        assert_eq!(ring.free() + held.values().sum::<u16>(), SIZE);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_bytes_break_a_parser() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = vec![0; random.usize(..900)];
            random.fill(&mut bytes);
            super::virtio_ring(&bytes);
            super::pci_capabilities(&bytes);
            // Small numbers and the largest make areas meet.
            bytes.fill_with(|| [0, 0, 0, 0xff, random.u8(..)][random.usize(..5)]);
            super::memory_map(&bytes);
            super::aml(&[b"_S5_\x12", &bytes[..bytes.len() % 12]].concat());
        }
    }
}
