//! Writes a firmware to a slot as it arrives, and checks it there.

use alloc::vec::Vec;
use core::cell::RefCell;
use core::future::poll_fn;
use core::task::Poll;

use drivers::DriveError;
use sha2::{Digest, Sha256};

use super::choice::{CHOICE_SIZE, CHOICE_START, Choice};
use crate::store::Direct;

/// So many bytes are written at a time, and wait in memory at most.
pub(super) const PIECE: usize = 32 << 10;

/// Why the firmware that boots has not changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    NoSlots,
    NoBootDisk,
    NoPrevious,
    NotFirmware,
    Damaged,
    Drive,
}

impl From<DriveError> for Fault {
    fn from(_: DriveError) -> Self {
        Self::Drive
    }
}

impl Fault {
    pub const fn cause_and_cure(self) -> (&'static str, &'static str) {
        match self {
            Self::NoSlots => (
                "the appliance did not boot from a disk with slots for firmware",
                "stop it, and run `pollux image --upgrade` on its disk, or replace its pollux.elf",
            ),
            Self::NoBootDisk => (
                "the boot disk is not a writable NVMe or virtio drive, or has a copy attached",
                "stop the appliance, and run `pollux image --upgrade DISK --no-trial`",
            ),
            Self::NoPrevious => (
                "no earlier firmware is kept",
                "run `pollux upgrade` with the earlier release's command",
            ),
            Self::NotFirmware => ("the file is not an ELF file", "send Pollux's firmware"),
            Self::Damaged => (
                "the firmware on the disk has another SHA-256",
                "send it again",
            ),
            Self::Drive => ("the boot disk failed", "try again, or replace it"),
        }
    }
}

pub(super) async fn save(disk: Direct, choice: Choice) -> Result<Choice, Fault> {
    disk.write(CHOICE_START, &choice.to_bytes()).await?;
    disk.flush().await?;
    Ok(choice)
}

/// Takes `length` bytes from `inbox` to the disk at `start`, durably.
pub(super) async fn fill(
    disk: &Direct,
    start: u64,
    inbox: &RefCell<Vec<u8>>,
    (length, digest): (usize, [u8; 32]),
) -> Result<(), Fault> {
    let pieces = (0..length)
        .step_by(PIECE)
        .map(|it| (start + it as u64, PIECE.min(length - it)));
    for (place, size) in pieces.clone() {
        let mut piece = poll_fn(|_| {
            let has_come = inbox.borrow().len() >= size;
            if has_come {
                Poll::Ready(inbox.take())
            } else {
                Poll::Pending
            }
        })
        .await;
        if place == start && !piece.starts_with(b"\x7fELF") {
            return Err(Fault::NotFirmware);
        }
        piece.resize(size.next_multiple_of(CHOICE_SIZE), 0);
        disk.write(place, &piece).await?;
    }
    disk.flush().await?;
    let mut found = Sha256::new();
    for (place, size) in pieces {
        found.update(&disk.read(place, size.next_multiple_of(CHOICE_SIZE)).await?[..size]);
    }
    (found.finalize() == digest)
        .then_some(())
        .ok_or(Fault::Damaged)
}
