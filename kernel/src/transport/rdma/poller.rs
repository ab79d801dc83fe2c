//! Polls one group's completion queues.

use alloc::vec::Vec;

use erdma::{Completion, Cq, Machine};
use nvmf::QueueId;

use super::batch::{self, Batch};
use super::turns::Turns;
use super::{RdmaConnection, ToPoller};
use crate::qpair::{Queue, Queues};
use crate::transport::{AnyConnection, Handler};

pub(crate) struct Poller<M> {
    cqs: Vec<Cq<M>>,
    /// By QP number, the queues that have not stopped.
    by_qp: Vec<Option<QueueId>>,
    pub turns: Turns,
}

impl<M: Machine> Poller<M> {
    pub fn new() -> Self {
        let (cqs, by_qp, turns) = Default::default();
        Self { cqs, by_qp, turns }
    }

    pub fn add(&mut self, id: QueueId, connection: &RdmaConnection<M>) {
        let number = connection.handle().number() as usize;
        self.by_qp.resize(self.by_qp.len().max(number + 1), None);
        self.by_qp[number] = Some(id);
    }

    pub fn remove(&mut self, id: QueueId, connection: &RdmaConnection<M>) {
        self.turns.leave(id);
        self.by_qp[connection.handle().number() as usize] = None;
    }

    pub fn take_message(
        &mut self,
        message: ToPoller<M>,
        queues: &mut Queues<M>,
        handler: &mut impl Handler<M>,
    ) {
        match message {
            ToPoller::AddCq(cq) => self.cqs.push(*cq),
            ToPoller::DropCq(number) => self.cqs.retain(|cq| cq.number() != number),
            ToPoller::AddKeys(id, keys) => {
                if let Some(Queue { qpair, .. }) = queues.get(id)
                    && let AnyConnection::Rdma(connection) = &mut qpair.connection
                {
                    connection.add_keys(keys);
                    handler.touch(qpair);
                }
            }
        }
    }

    pub fn backlog_turns(&self) -> usize {
        let entries = self.cqs.iter().map(|cq| cq.handle().entries());
        entries.max().unwrap_or(0) / batch::FEWEST
    }

    #[inline]
    pub fn poll(
        &mut self,
        queues: &mut Queues<M>,
        is_contended: bool,
        handler: &mut impl Handler<M>,
    ) -> bool {
        let mut busy = false;
        for mut batch in self.cqs.iter_mut().filter_map(Batch::of) {
            busy = true;
            while let Some(number) = batch.next_qp() {
                let id = self.by_qp.get(number as usize).copied().flatten();
                match id.and_then(|id| queues.get(id)) {
                    Some(queue) => take_run(queue, &mut batch, is_contended, handler),
                    // A stopped queue's flushed work needs no attention.
                    None => batch.for_run(|_| false),
                }
            }
        }
        if self.turns.has_waiting() {
            self.turns.serve(queues, handler);
        }
        busy
    }
}

/// Takes the run of completions that `batch` has come to, which are all for `queue`.
#[inline(never)]
fn take_run<M: Machine>(
    queue: &mut Queue<M>,
    batch: &mut Batch<'_, M>,
    is_contended: bool,
    handler: &mut impl Handler<M>,
) {
    if let AnyConnection::Rdma(connection) = &mut queue.qpair.connection {
        connection.window.is_contended = is_contended && queue.qpair.view.is_some();
    }
    handler.touch(&mut queue.qpair);
    batch.for_run(
        #[inline(always)]
        |completion| {
            if completion.queue() == erdma::Queue::Send {
                // Without a copy of its own, every completion would be stored for this call.
                take_sends(queue, core::hint::black_box(completion), handler);
            } else if let AnyConnection::Rdma(connection) = &mut queue.qpair.connection
                && let Some((slot, data_bytes)) = connection.complete_receive(completion)
            {
                handler.capsule(queue, slot, data_bytes);
                return data_bytes > 0;
            }
            false
        },
    );
}

#[cold]
#[inline(never)]
fn take_sends<M: Machine>(
    queue: &mut Queue<M>,
    completion: Completion,
    handler: &mut impl Handler<M>,
) {
    if let AnyConnection::Rdma(connection) = &mut queue.qpair.connection
        && let Some((slot, sink)) = connection.complete_sends(completion, |it| handler.sent(it))
    {
        handler.data(queue, slot, sink, true);
    }
}
