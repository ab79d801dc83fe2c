//! Gives a host's connections their bursts one after another, so that it gains nothing by opening more.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use erdma::Machine;
use nvmf::QueueId;

use crate::qpair::{Queue, Queues};
use crate::transport::{AnyConnection, Handler};

/// How long a burst that stands still may hold up its host's other connections, which may be the
/// way round a fault.
const PATIENCE: Duration = Duration::from_millis(10);

struct Turn {
    id: QueueId,
    /// The connection's progress when it was last seen, if its burst had begun.
    progress: Option<u64>,
    deadline: Duration,
}

/// One host's connections in one poll group.
struct Line {
    host_name: u64,
    last: Option<Turn>,
    waiting: VecDeque<QueueId>,
}

/// A line outlasts its waiting, so that a turn costs no allocation.
#[derive(Default)]
pub(crate) struct Turns {
    lines: Vec<Line>,
    has_waiting: bool,
}

impl Turns {
    #[inline(never)]
    pub fn join(&mut self, host_name: u64, id: QueueId) {
        let line = match self.lines.iter().position(|it| it.host_name == host_name) {
            Some(place) => &mut self.lines[place],
            None => self.lines.push_mut(Line {
                host_name,
                last: None,
                waiting: VecDeque::new(),
            }),
        };
        line.waiting.push_back(id);
        self.has_waiting = true;
    }

    pub fn leave(&mut self, id: QueueId) {
        self.lines.retain_mut(|line| {
            line.last.take_if(|it| it.id == id);
            line.waiting.retain(|&it| it != id);
            line.last.is_some() || !line.waiting.is_empty()
        });
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.has_waiting
    }

    /// Opens the next window of each host whose last burst is over.
    #[inline(never)]
    pub fn serve<M: Machine>(&mut self, queues: &mut Queues<M>, handler: &mut impl Handler<M>) {
        let now = handler.now();
        for line in self.lines.iter_mut().filter(|it| !it.waiting.is_empty()) {
            if let Some(turn) = &mut line.last
                && let Some(Queue { qpair, .. }) = queues.get(turn.id)
                && let AnyConnection::Rdma(connection) = &mut qpair.connection
                && let Some(progress) = connection.burst_progress()
            {
                // A burst behind a long backlog is slow too, and lifting its bound would renew that.
                if turn.progress.replace(progress) != Some(progress) {
                    turn.deadline = now + PATIENCE;
                }
                if now < turn.deadline {
                    continue;
                }
                connection.window.set_overdue();
            }
            if let Some(Queue { qpair, .. }) =
                line.waiting.pop_front().and_then(|id| queues.get(id))
                && let AnyConnection::Rdma(connection) = &mut qpair.connection
            {
                // If its last burst is still under way, that is overdue and has had its time.
                line.last = Some(Turn {
                    id: qpair.id,
                    progress: connection.burst_progress(),
                    deadline: now,
                });
                connection.window.open();
                handler.touch(qpair);
            }
        }
        self.has_waiting = self.lines.iter().any(|it| !it.waiting.is_empty());
    }
}
