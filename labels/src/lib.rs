//! Reads the labels that Linux puts on disks: [GPT](gpt) partition tables and [LVM2](lvm) groups.
//!
//! Nothing here trusts a disk, and only an [`lvm::Plan`] writes to one. The readers are `async`, and do a bounded amount
//! of work between two reads of at most [`MOST_BYTES`]. So a caller that must not block can poll
//! them once in a turn, and needs no executor.
#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod gpt;
pub mod lvm;
mod map;
#[cfg(feature = "testing")]
pub mod testing;

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::future::poll_fn;
use core::ops::Range;
use core::task::Poll;

pub use map::{Map, Part};

/// The most bytes that a reader asks for at once, before they are rounded to whole blocks.
pub const MOST_BYTES: usize = 32 << 10;

/// A disk whose labels are to be read. It prints as its name in a message.
pub trait Disk: fmt::Display {
    /// What stands for the disk in a [`Map`].
    type Id: Copy;

    /// That, for this disk.
    fn id(&self) -> Self::Id;

    /// The number of its blocks.
    fn blocks(&self) -> u64;

    /// Its block size is two to this power, from 512 to 4096 bytes.
    fn block_shift(&self) -> u8;

    /// Reads at least one block, within the disk. `None` if that fails.
    fn read(&self, first: u64, blocks: u32) -> impl Future<Output = Option<Vec<u8>>>;
}

/// A disk whose labels can be changed. Each method gives `None` if it fails.
pub trait WritableDisk: Disk {
    /// Writes whole blocks, and at most [`MOST_BYTES`].
    fn write(&self, first: u64, bytes: Vec<u8>) -> impl Future<Output = Option<()>>;

    /// Makes any number of blocks read as zeroes.
    fn zero(&self, blocks: Range<u64>) -> impl Future<Output = Option<()>>;

    /// Makes all that durable.
    fn flush(&self) -> impl Future<Output = Option<()>>;
}

/// Leaves the rest of the work for the next poll.
pub async fn end_turn() {
    let mut has_waited = false;
    poll_fn(|_| match core::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}

/// What is wrong with labels, in words for the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// A sentence without its full stop.
    pub cause: String,
    /// What to do about it.
    pub cure: &'static str,
}

impl Fault {
    /// A fault with this cause and this cure.
    pub fn new(cause: impl fmt::Display, cure: &'static str) -> Self {
        let cause = alloc::format!("{cause}");
        Self { cause, cure }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.cure)
    }
}

/// The bytes that must be zero for a disk of this `size` to count as blank, in pieces of at most
/// `most`. Partition tables, file systems and volume managers all keep something in the first 8 MiB
/// or the last MiB. Samples between those are for data that has no format.
pub fn places_of_blankness(size: u64, most: usize) -> impl Iterator<Item = Range<u64>> {
    const HEAD: u64 = 8 << 20;
    const SAMPLE: u64 = 4096;
    let samples = (1..64).map(move |number| size / 64 * number / SAMPLE * SAMPLE);
    let samples = samples.filter(|&it| it >= HEAD).map(|it| it..it + SAMPLE);
    let ends = [
        0..HEAD.min(size),
        size.saturating_sub(1 << 20).max(HEAD)..size,
    ];
    ends.into_iter()
        .chain(samples)
        .flat_map(move |Range { start, end }| {
            (start..end)
                .step_by(most)
                .map(move |it| it..end.min(it + most as u64))
        })
}

fn size_of_disk(disk: &impl Disk) -> u64 {
    disk.blocks().saturating_mul(1 << disk.block_shift())
}

/// Reads from 1 to [`MOST_BYTES`] bytes, which need not be whole blocks.
async fn read_bytes(disk: &impl Disk, offset: u64, length: usize) -> Result<Vec<u8>, Fault> {
    let end = offset.checked_add(length as u64);
    let Some(end) = end.filter(|&end| end <= size_of_disk(disk)) else {
        let cause = format_args!("{disk} is too small for its labels");
        return Err(Fault::new(cause, "name the right drive"));
    };
    let shift = disk.block_shift();
    let (first, last) = (offset >> shift, (end - 1) >> shift);
    let skipped = (offset - (first << shift)) as usize;
    let read = disk.read(first, (last - first + 1) as u32).await;
    let Some(mut bytes) = read.filter(|it| it.len() >= skipped + length) else {
        let cause = format_args!("{disk} failed a read of its labels, or did not answer");
        return Err(Fault::new(cause, "check the drive, and apply again"));
    };
    bytes.truncate(skipped + length);
    bytes.drain(..skipped);
    Ok(bytes)
}
