//! What has gone wrong with a drive, and which statuses that allows to which commands.

use std::ops::Range;
use std::time::Duration;

use drivers::{Action, DriveError, Request};

use crate::appliance::LONGEST_CORE_DELAY;
use crate::harness::DO_NOT_RETRY;

pub const INTERNAL_ERROR: u16 = 0x006 | DO_NOT_RETRY;
const CAPACITY_EXCEEDED: u16 = 0x081 | DO_NOT_RETRY;
const WRITE_FAULT: u16 = 0x280;
const UNRECOVERED_READ: u16 = 0x281;
/// How a host is told that a reset may have emptied the cache.
pub const CACHE_LOST: u16 = WRITE_FAULT | DO_NOT_RETRY;

struct Failure {
    at: Duration,
    request: Request,
    status: u16,
}

#[derive(Default)]
pub struct Mishaps {
    /// Oldest first.
    failures: Vec<Failure>,
    /// Whether the drive gives its driver cause to reset it.
    ails: bool,
    /// Whether the driver is resetting it for such a cause.
    is_out: bool,
    /// When that was last so.
    out_at: Option<Duration>,
    /// The same, but only since the appliance's boot.
    pub cache_lost_at: Option<Duration>,
}

impl Mishaps {
    /// The drive has just reported that `request` failed.
    pub fn record(&mut self, at: Duration, request: Request, error: DriveError) {
        let media = match request.action {
            Action::Read => UNRECOVERED_READ,
            _ => WRITE_FAULT,
        };
        let status = match error {
            DriveError::Failed => media,
            DriveError::Medium | DriveError::CacheLost => media | DO_NOT_RETRY,
            DriveError::Refused => INTERNAL_ERROR,
            DriveError::Full => CAPACITY_EXCEEDED,
            DriveError::WriteProtected => crate::harness::WRITE_PROTECTED,
        };
        self.failures.push(Failure {
            at,
            request,
            status,
        });
    }

    /// A driver that resets a drive which did not ail gets no excuse.
    pub fn follow_driver(&mut self, now: Duration, is_serving: bool, ails: bool) {
        if self.is_out || self.ails && !is_serving {
            // Each core takes the drive back in a turn of its own.
            self.out_at = Some(now + 2 * LONGEST_CORE_DELAY);
            (self.cache_lost_at, self.is_out) = (self.out_at, !is_serving);
        }
        self.ails = ails;
    }

    pub fn is_out(&self) -> bool {
        self.is_out
    }

    pub fn boot(&mut self) {
        (self.ails, self.is_out, self.cache_lost_at) = (false, false, None);
    }

    fn failures(&self, disk: u32, since: Duration) -> impl Iterator<Item = &Failure> {
        let recent = (self.failures.iter().rev()).take_while(move |it| it.at >= since);
        recent.filter(move |it| it.request.disk == disk)
    }

    /// Whether a command that was `sent` then, for these `blocks`, may end now with `status`.
    pub fn allow(&self, status: u16, disk: u32, blocks: [&Range<u64>; 2], sent: Duration) -> bool {
        let concerns_it = |request: &Request| {
            let start = request.extent.start;
            let end = start + u64::from(request.extent.blocks);
            request.action == Action::Flush
                || blocks.iter().any(|it| it.start < end && start < it.end)
        };
        self.out_at >= Some(sent) && [WRITE_FAULT, UNRECOVERED_READ].contains(&status)
            || (self.failures(disk, sent)).any(|it| it.status == status && concerns_it(&it.request))
    }

    /// Whether a flush of the disk may have failed since then.
    pub fn allow_failed_flush(&self, disk: u32, since: Duration) -> bool {
        self.out_at >= Some(since)
            || (self.failures(disk, since)).any(|it| it.request.action == Action::Flush)
    }
}
