//! Fused Compare and Write: pairs the halves, and runs them while the volume is paused.

use core::time::Duration;

use erdma::Machine;
use nvmf::io;
use nvmf::wire::{self, Data, Fuse, Status};

use super::intake::Decoded;
use super::queue::{Command, FirstHalf, Io, Pairing, Queue};
use super::{Core, Worker};
use crate::drive::DriveQueue;
use crate::message::{Event, Tag};

/// Hosts send both halves together. A first half that is still alone after this stays alone.
const PARTNER_TIMEOUT: Duration = Duration::from_secs(1);

impl<M: Machine, Q: DriveQueue> Core<M, Q> {
    /// Takes a command that says that it is fused, or that follows a first half.
    #[cold]
    pub(super) fn take_fused(
        &mut self,
        queue: &mut Queue<M>,
        slot: u16,
        capsule: &wire::Command,
        data: Data,
        decoded: Result<Decoded, Status>,
    ) {
        let fuse = capsule.fuse();
        if fuse != Fuse::Second {
            self.fail_first_half(queue);
        }
        let command = Command::io(capsule.id.get(), data, decoded, self.pulse.stamp());
        queue.commands[usize::from(slot)] = Some(command);
        let half = decoded.and_then(
            |Decoded {
                 volume, operation, ..
             }| { io::check_fused_half(fuse, operation).map(|()| (volume, operation)) },
        );
        match (fuse, queue.first_half.take()) {
            (Fuse::None, _) => self.seek_allowance(queue, slot),
            (Fuse::First, _) => {
                let deadline = self.now + PARTNER_TIMEOUT;
                queue.first_half = Some(FirstHalf {
                    slot,
                    half,
                    deadline,
                });
                if !self.half_fused.contains(&queue.id) {
                    self.half_fused.push(queue.id);
                }
            }
            (Fuse::Second, None) => {
                self.finish(
                    queue,
                    slot,
                    half.err().unwrap_or(Status::MISSING_FUSED).into(),
                );
            }
            (Fuse::Second, Some(first)) => match io::check_fused_pair(first.half, half) {
                Ok(()) => self.pair(queue, first.slot, slot),
                Err(statuses) => {
                    for (slot, status) in [first.slot, slot].into_iter().zip(statuses) {
                        self.finish(queue, slot, status.into());
                    }
                }
            },
        }
    }

    pub(super) fn fail_first_half(&mut self, queue: &mut Queue<M>) {
        if let Some(FirstHalf { slot, half, .. }) = queue.first_half.take() {
            self.finish(
                queue,
                slot,
                half.err().unwrap_or(Status::MISSING_FUSED).into(),
            );
        }
    }

    fn pair(&mut self, queue: &mut Queue<M>, compare: u16, write: u16) {
        let halves = [
            (
                compare,
                Pairing::Compare {
                    write,
                    lacking_data: 2,
                },
            ),
            (write, Pairing::Write { compare }),
        ];
        for (slot, pairing) in halves {
            if let Some(io) = queue.io(slot) {
                io.pairing = pairing;
            }
            self.seek_allowance(queue, slot);
        }
    }

    /// The volume is paused only once both halves have their data, so no host can keep it so.
    pub(super) fn half_has_data(&mut self, queue: &mut Queue<M>, compare: u16) {
        let tag = queue.tag(compare);
        if let Some(Io {
            volume,
            pairing: Pairing::Compare { lacking_data, .. },
            ..
        }) = queue.io(compare)
        {
            *lacking_data -= 1;
            if *lacking_data == 0 {
                self.control.send(Event::WantLock(*volume, tag));
            }
        }
    }

    pub(super) fn half_ended(
        &mut self,
        queue: &mut Queue<M>,
        volume: u32,
        pairing: Pairing,
        status: Status,
    ) {
        if let Pairing::Compare { write, .. } = pairing {
            if status == Status::SUCCESS && queue.link.is_some() {
                return self.execute(queue, write);
            }
            self.finish(queue, write, Status::FAILED_FUSED.into());
        }
        self.control.send(Event::Unlock(volume));
    }
}

impl<M: Machine, Q: DriveQueue> Worker<M, Q> {
    /// Runs the pair that asked for `volume`, unless its queue has stopped since.
    pub(super) fn run_pair(&mut self, volume: u32, tag: Tag) {
        if let Some(queue) = self
            .queues
            .get(tag.queue)
            .filter(|queue| queue.link.is_some())
            && let Some(io) = queue.io(tag.slot).filter(|io| io.volume == volume)
            && matches!(
                io.pairing,
                Pairing::Compare {
                    lacking_data: 0,
                    ..
                }
            )
        {
            self.core.execute(queue, tag.slot);
        } else {
            self.core.control.send(Event::Unlock(volume));
        }
    }

    #[inline]
    pub(super) fn expire_first_halves(&mut self) {
        for index in (0..self.core.half_fused.len()).rev() {
            if let Some(queue) = self.queues.get(self.core.half_fused[index]) {
                if queue
                    .first_half
                    .as_ref()
                    .is_some_and(|first| self.core.now < first.deadline)
                {
                    continue;
                }
                self.core.fail_first_half(queue);
            }
            self.core.half_fused.swap_remove(index);
        }
    }
}
