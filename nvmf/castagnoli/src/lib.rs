//! CRC-32C by the CPU's instruction. The published crates that use it need `std` to find it.
#![no_std]
#![allow(unsafe_code)]

use core::arch::x86_64::{_mm_crc32_u8, _mm_crc32_u64};

use crc::{CRC_32_ISCSI, Crc};

cpufeatures::new!(has_instruction, "sse4.2");

/// The checksum of `bytes` after others whose checksum is `crc`. That of no bytes is 0.
#[inline]
pub fn append(crc: u32, bytes: &[u8]) -> u32 {
    match has_instruction::get() {
        // SAFETY: the CPU has SSE 4.2.
        true => unsafe { by_instruction(crc, bytes) },
        false => by_table(crc, bytes),
    }
}

#[target_feature(enable = "sse4.2")]
fn by_instruction(crc: u32, bytes: &[u8]) -> u32 {
    let add = |crc, word: &[u8; 8]| _mm_crc32_u64(crc, u64::from_le_bytes(*word));
    let (words, rest) = bytes.as_chunks();
    let crc = words.iter().fold(u64::from(!crc), add) as u32;
    !rest.iter().fold(crc, |crc, &byte| _mm_crc32_u8(crc, byte))
}

#[cold]
fn by_table(crc: u32, bytes: &[u8]) -> u32 {
    static TABLE: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
    let mut digest = TABLE.digest_with_initial(!crc.reverse_bits());
    digest.update(bytes);
    digest.finalize()
}

#[test]
fn both_ways_agree_with_the_check_value_and_with_each_other_in_pieces() {
    assert_eq!(by_table(0, b"123456789"), 0xe306_9283);
    let (mut rng, mut all) = (fastrand::Rng::with_seed(1), [0; 100]);
    for length in 0..all.len() {
        rng.fill(&mut all);
        let (first, second) = all[..length].split_at(rng.usize(..=length));
        for way in [append, by_table] {
            assert_eq!(way(way(0, first), second), by_table(0, &all[..length]));
        }
    }
}
