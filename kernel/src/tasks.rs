//! What a poll group does for the control core, beside its requests.

use alloc::collections::BTreeMap;

use drivers::{Completion, DriveQueue};
use erdma::Machine;
use nvmf::io::Operation;
use nvmf::wire::Status;

use crate::bdev::{Context, Job, LabelIo, Pause};
use crate::message::{Event, Task};
use crate::resources::Resources;

/// Sets a task's I/O apart from those of requests. The rest of its tag is its ticket.
const TASK_BIT: u32 = 1 << 31;

/// A turn counts its frames before it takes messages, and reports the queues that have ended after
/// it has seen to tasks. So a catch-up needs two turns beyond the one that finds nothing.
const TURNS_TO_REPORT: usize = 2;

enum Progress {
    /// So many more turns may find or report what arrived before the task.
    CatchingUp(usize),
    Unmapping,
    Quiescing {
        volume: u32,
        mark: u64,
    },
    Running {
        volume: u32,
        host: Option<u64>,
        job: Job,
        is_in_drive: bool,
    },
    /// The I/O, until the drive has taken it.
    AmongLabels(Option<LabelIo>),
    Done,
}

/// The tasks under way, by ticket.
#[derive(Default)]
pub(crate) struct Tasks(BTreeMap<u32, Progress>);

impl Tasks {
    /// Tickets stay below this.
    pub const TICKETS: u32 = TASK_BIT;

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a task's I/O comes back with.
    pub fn tag(ticket: u32) -> u32 {
        TASK_BIT | ticket
    }

    #[inline(always)]
    pub fn owns(completion: &Completion) -> bool {
        completion.tag & TASK_BIT != 0
    }

    /// `backlog_turns` is how many turns it may take to empty the transports.
    pub fn start<M: Machine, Q>(
        &mut self,
        ticket: u32,
        task: Task,
        backlog_turns: usize,
        shared: &mut Resources<M, Q>,
    ) {
        let running = |volume, host, operation| Progress::Running {
            volume,
            host,
            job: Job::new(operation, true),
            is_in_drive: false,
        };
        let progress = match task {
            Task::Sync => Progress::Done,
            Task::CatchUp => Progress::CatchingUp(backlog_turns + TURNS_TO_REPORT),
            Task::Unmap => Progress::Unmapping,
            Task::Quiesce(volume) => {
                let mark = shared.volumes[volume as usize].in_flight.mark();
                Progress::Quiescing { volume, mark }
            }
            // A drive that has died must not hold the control core up, if it has nothing to lose.
            Task::Flush(volume, _) if !shared.volumes[volume as usize].has_unflushed() => {
                Progress::Done
            }
            Task::Flush(volume, host) => running(volume, host, Operation::Flush),
            Task::Zero(volume, extent) => running(
                volume,
                None,
                Operation::WriteZeroes {
                    extent,
                    deallocate: true,
                },
            ),
        };
        self.0.insert(ticket, progress);
    }

    pub fn start_io(&mut self, ticket: u32, io: LabelIo) {
        self.0.insert(ticket, Progress::AmongLabels(Some(io)));
    }

    /// Moves each task on. Returns whether any has moved.
    #[cold]
    pub fn advance<M: Machine, Q: DriveQueue>(
        &mut self,
        has_found_capsules: bool,
        shared: &mut Resources<M, Q>,
    ) -> bool {
        let mut is_busy = false;
        self.0.retain(|&ticket, progress| {
            let status = match progress {
                Progress::CatchingUp(turns) => {
                    is_busy = true;
                    if !has_found_capsules {
                        *turns = TURNS_TO_REPORT.min(*turns);
                    }
                    let is_done = *turns == 0;
                    *turns = turns.saturating_sub(1);
                    is_done.then_some(Status::SUCCESS)
                }
                Progress::Unmapping => {
                    is_busy = true;
                    (!shared.devices.pool.is_unmapping()).then_some(Status::SUCCESS)
                }
                &mut Progress::Quiescing { volume, mark } => {
                    let in_flight = &mut shared.volumes[volume as usize].in_flight;
                    in_flight.has_drained(mark).then_some(Status::SUCCESS)
                }
                Progress::Running {
                    is_in_drive: true, ..
                } => None,
                Progress::Running {
                    volume,
                    host,
                    job,
                    is_in_drive,
                } => {
                    let pause = job.run(&mut None, &mut context(shared, *volume, *host, ticket));
                    is_busy |= !matches!(pause, Pause::Blocked | Pause::DriveFull(_));
                    *is_in_drive = pause == Pause::InDevice;
                    let Pause::Ended(status) = pause else {
                        return true;
                    };
                    job.abandon(
                        &mut shared.volumes[*volume as usize],
                        &mut shared.devices.pool,
                    );
                    Some(status)
                }
                Progress::AmongLabels(unsent) => {
                    let sent =
                        unsent.take_if(|it| it.start(Self::tag(ticket), &mut shared.devices));
                    is_busy |= sent.is_some();
                    None
                }
                Progress::Done => Some(Status::SUCCESS),
            };
            is_busy |= status.is_some();
            status
                .map(|it| shared.control.send(Event::TaskDone(ticket, it)))
                .is_none()
        });
        is_busy
    }

    #[cold]
    pub fn complete<M: Machine, Q: DriveQueue>(
        &mut self,
        completion: Completion,
        shared: &mut Resources<M, Q>,
    ) {
        let ticket = completion.tag & !TASK_BIT;
        if let Some(Progress::Running {
            volume,
            host,
            job,
            is_in_drive,
        }) = self.0.get_mut(&ticket)
        {
            *is_in_drive = false;
            job.complete(
                (completion.result, completion.buffer),
                &mut None,
                &mut context(shared, *volume, *host, ticket),
            );
        } else {
            // It was among labels, perhaps for the boot, which has given it up.
            let bytes = shared.devices.take_bytes(completion);
            self.0.remove(&ticket);
            shared.control.send(Event::LabelIoDone(ticket, bytes));
        }
    }
}

/// A task goes ahead of the requests that wait for its drive.
fn context<M: Machine, Q>(
    shared: &mut Resources<M, Q>,
    volume: u32,
    host: Option<u64>,
    ticket: u32,
) -> Context<'_, M, Q> {
    Context {
        volume: &mut shared.volumes[volume as usize],
        devices: &mut shared.devices,
        tag: Tasks::tag(ticket),
        host,
        has_turn: true,
    }
}
