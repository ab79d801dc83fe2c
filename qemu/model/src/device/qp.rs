//! Queue pairs: creation, doorbells, completions, stopping and flushing.

use erdma::abi::command::{CreateQp, ModifyQp, Reflush};
use erdma::abi::completion::{AsyncType, QueueType, Syndrome};
use erdma::abi::doorbell::{RqDoorbell, SqDoorbell};
use erdma::abi::limits::{MAX_PDS, MAX_SQ_WQEBBS, MIN_PAGE_SHIFT, RQE_SIZE, WQEBB_SIZE};
use erdma::abi::roce::RoceState;
use erdma::abi::work::{Opcode, Sge};

use super::doorbell_pages::Owner;
use super::ring::{PageList, Ring, RingLayout};
use super::roce::Attributes;
use super::work_queue::{ReceiveQueue, SendQueue, check_record};
use super::{Delivery, Device, Effect, LOG_MAX_RQ, Wqe};
use crate::LatePosts;
use crate::memory::Memory;
use crate::violation::{Checked, breach, require};

/// Where each queue's value is in the pairs of a CREATE_QP command.
const SQ: usize = 0;
const RQ: usize = 1;

#[derive(Clone, Copy)]
pub(crate) enum State {
    Idle,
    /// Ready to send, on the connection that this command described.
    Connected(ModifyQp),
    /// In RoCEv2 mode, any state but the first and the last.
    Roce(RoceState),
    /// Closing, terminated or in error, which differ only to the driver.
    Stopped,
}

pub(crate) struct Qp {
    pub pd: u32,
    pub cookie: u32,
    pub state: State,
    pub roce: Attributes,
    /// The cookie of the QP that last connected to this one.
    pub suitor: Option<u32>,
    /// Whether the wire has this QP in its line of those with work.
    pub scheduled: bool,
    /// Whether the next WQE has been counted as waiting for a receive.
    pub starved: bool,
    /// Whether its peer's transfers wait, as they do behind a congested link.
    pub stalled: bool,
    pub(super) doorbells: Owner,
    sq: SendQueue,
    rq: ReceiveQueue,
}

impl Qp {
    /// Forgets all work without completing it, and starts both rings afresh.
    pub(super) fn reset(&mut self) {
        (self.state, self.starved) = (State::Idle, false);
        (self.sq.posted, self.rq.posted) = (0, 0);
        self.sq.waiting.clear();
        self.sq.unreported.clear();
        self.rq.waiting.clear();
    }

    pub fn next_wqe(&self) -> Option<&Wqe> {
        self.sq.waiting.front()
    }

    pub fn next_receive(&self) -> Option<Sge> {
        self.rq.waiting.front().map(|rqe| rqe.buffer)
    }

    pub fn check_unchanged(&self, memory: &Memory, wqe: &Wqe) -> Checked {
        self.sq.check_unchanged(memory, wqe)
    }

    /// Takes in one queue's entries up to `producer`, which has been checked.
    fn fetch(&mut self, memory: &Memory, post: Post, counters: &mut super::Counters) -> Checked {
        let Post { qpn, producer, .. } = post;
        match post.queue {
            QueueType::Send => self.sq.fetch(memory, qpn, producer, &mut counters.wqes),
            _ => self.rq.fetch(memory, qpn, producer, &mut counters.rqes),
        }
    }

    /// Checks a new producer index, and returns the ring if the index moves.
    fn check_advance(
        &self,
        Post {
            queue, producer, ..
        }: Post,
    ) -> Checked<Option<&Ring>> {
        let (checked, ring) = match queue {
            QueueType::Send => (self.sq.check_advance(producer), &self.sq.ring),
            _ => (self.rq.check_advance(producer), &self.rq.ring),
        };
        checked.map(|()| (producer != self.posted(queue)).then_some(ring))
    }

    fn posted(&self, queue: QueueType) -> u16 {
        match queue {
            QueueType::Send => self.sq.posted,
            _ => self.rq.posted,
        }
    }
}

/// A driver's word that one queue of a QP is filled up to `producer`.
#[derive(Clone, Copy)]
struct Post {
    qpn: u32,
    queue: QueueType,
    producer: u16,
}

impl std::fmt::Display for Post {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} queue of QP {}", self.queue, self.qpn)
    }
}

/// Whether one free-running index comes before another, by no more than the deepest ring.
fn precedes(index: u16, other: u16) -> bool {
    (1..=MAX_SQ_WQEBBS).contains(&other.wrapping_sub(index).into())
}

fn ring_of(memory: &Memory, command: &CreateQp, queue: usize) -> Checked<Ring> {
    let (entry_size, log_max) = match queue {
        SQ => (WQEBB_SIZE, MAX_SQ_WQEBBS.ilog2()),
        _ => (RQE_SIZE, LOG_MAX_RQ.into()),
    };
    let log_depth = u32::from(command.shape[queue].log_depth());
    require!(
        log_depth <= log_max,
        Command,
        "a ring cannot have 2^{log_depth} entries"
    );
    let (mtt, first) = (command.mtt[queue], command.address[queue]);
    let [second, third, fourth] = command.more_pages[queue];
    let inline = [first, second, third, fourth];
    let layout = RingLayout {
        depth: 1 << log_depth,
        entry_size,
        page_shift: command.cq[queue].page_shift(),
        first_page_offset: u64::from(mtt.first_page_offset()) << MIN_PAGE_SHIFT,
        page_count: mtt.page_count().into(),
        pages: match mtt.level() {
            0 => PageList::Inline(&inline),
            _ => PageList::Table(first),
        },
        record: command.record[queue],
    };
    Ring::new(memory, layout)
}

impl Device {
    /// Returns the new QP's number.
    pub fn create_qp(&mut self, command: CreateQp, cookie: u32) -> Checked<u32> {
        let (qpn, pd) = (command.shape[SQ].number(), command.shape[RQ].number());
        require!(pd < MAX_PDS, Number, "there is no PD {pd}");
        let cqns = command.cq.map(|word| word.cqn());
        cqns.iter()
            .try_for_each(|&cqn| self.cqs.get(cqn).map(drop))?;
        let (sq_page, rq_page) = (command.sq_doorbell_page, command.rq_doorbell_page);
        let qp = Qp {
            pd,
            cookie,
            state: State::Idle,
            roce: match self.settings.roce {
                true => Attributes::new(qpn, command.kind)?,
                false => Attributes::default(),
            },
            suitor: None,
            scheduled: false,
            starved: false,
            stalled: false,
            doorbells: match command.cq[SQ].extended_doorbells() {
                true => self.doorbell_pages.owner_for_qp(sq_page, rq_page)?,
                false => Owner::Shared,
            },
            sq: SendQueue::new(ring_of(&self.memory, &command, SQ)?, cqns[SQ]),
            rq: ReceiveQueue::new(ring_of(&self.memory, &command, RQ)?, cqns[RQ]),
        };
        self.qps.insert(qpn, qp)?;
        for cqn in cqns {
            self.cqs.get_mut(cqn)?.users += 1;
        }
        Ok(qpn)
    }

    pub(super) fn destroy_qp(&mut self, qpn: u32) -> Checked {
        let Qp { sq, rq, .. } = *self.qps.remove(qpn)?;
        for cqn in [sq.cqn, rq.cqn] {
            self.cqs.get_mut(cqn)?.users -= 1;
        }
        let memory = &self.memory;
        let mut in_use = sq.unreported.iter().chain(&sq.waiting);
        let intact = [&sq.ring, &rq.ring]
            .iter()
            .try_for_each(|ring| ring.check_intact(memory))
            .and_then(|()| in_use.try_for_each(|wqe| sq.check_unchanged(memory, wqe)));
        self.note(intact.map_err(|breach| breach.on(format_args!("destroying QP {qpn}"))));
        Ok(())
    }

    pub(super) fn ring_sq(&mut self, doorbell: SqDoorbell, rung_by: Owner) -> Checked<Effect> {
        let (qpn, producer) = (doorbell.qpn(), doorbell.producer());
        self.ring_qp(
            Post {
                qpn,
                queue: QueueType::Send,
                producer,
            },
            rung_by,
            Effect::Sends(qpn),
        )
    }

    pub(super) fn ring_rq(&mut self, doorbell: RqDoorbell, rung_by: Owner) -> Checked<Effect> {
        let (qpn, producer) = (doorbell.qpn(), doorbell.producer());
        let post = Post {
            qpn,
            queue: QueueType::Receive,
            producer,
        };
        self.ring_qp(post, rung_by, Effect::Receives(qpn))
    }

    fn ring_qp(&mut self, post: Post, rung_by: Owner, effect: Effect) -> Checked<Effect> {
        let qpn = post.qpn;
        let qp = self
            .qps
            .find_mut(qpn)
            .ok_or_else(|| breach!(Doorbell, "there is no QP {qpn}"))?;
        require!(
            qp.doorbells == rung_by,
            Doorbell,
            "QP {qpn} was rung in another's page"
        );
        require!(
            !(self.settings.roce && matches!(qp.state, State::Idle)),
            Doorbell,
            "QP {qpn} was rung in the reset state"
        );
        let Some(ring) = qp.check_advance(post).map_err(|breach| breach.on(post))? else {
            return Ok(Effect::None);
        };
        if self.settings.doorbell_for_each_receive && post.queue == QueueType::Receive {
            let count = post.producer.wrapping_sub(qp.rq.posted);
            require!(count == 1, Doorbell, "{count} receives had one doorbell");
        }
        let record = check_record(&self.memory, ring, qpn, post.producer);
        let fetched = qp.fetch(&self.memory, post, &mut self.counters);
        let stopped = matches!(qp.state, State::Stopped);
        self.note(record.map_err(|breach| breach.on(post)));
        if let Err(breach) = fetched {
            // There is no telling where the next entry starts.
            self.report(breach.on(post));
            self.abort_qp(qpn, AsyncType::QpFatal);
            return Ok(Effect::Stopped);
        }
        if self.settings.cq_must_hold_a_flush {
            self.note(self.check_flush_room(qpn));
        }
        if !stopped {
            return Ok(effect);
        }
        let flush_now = match self.settings.late_posts {
            LatePosts::Flushed => true,
            LatePosts::NeedReflush => false,
            LatePosts::NeedReflushUnlessExtended => rung_by != Owner::Shared,
        };
        if flush_now {
            self.stop_qp(qpn);
        }
        Ok(Effect::None)
    }

    /// Checks that each CQ of a QP could take a flush of every queue that completes there.
    fn check_flush_room(&self, qpn: u32) -> Checked {
        let owed = |qp: &Qp| {
            [
                (qp.sq.cqn, qp.sq.waiting.len()),
                (qp.rq.cqn, qp.rq.waiting.len()),
            ]
        };
        for (cqn, _) in owed(self.qps.get(qpn)?) {
            let queues = self.qps.values().flat_map(owed);
            let total: usize = queues
                .filter_map(|(to, count)| (to == cqn).then_some(count))
                .sum();
            let depth = self.cqs.get(cqn)?.entries.ring.depth as usize;
            require!(
                total <= depth,
                CqTooSmall,
                "CQ {cqn} holds {depth}, and is owed {total}"
            );
        }
        Ok(())
    }

    /// Flushes up to the given indexes. They may be behind the doorbells, or ahead of them.
    pub(super) fn reflush(&mut self, command: Reflush) -> Checked {
        let qpn = command.qpn;
        let qp = self.qps.get_mut(qpn)?;
        require!(
            matches!(qp.state, State::Stopped),
            Command,
            "QP {qpn} has not been stopped"
        );
        let (sq_end, rq_end) = (command.sq_producer as u16, command.rq_producer as u16);
        for (queue, producer) in [(QueueType::Send, sq_end), (QueueType::Receive, rq_end)] {
            let post = Post {
                qpn,
                queue,
                producer,
            };
            if precedes(qp.posted(queue), producer) {
                qp.check_advance(post)?;
                qp.fetch(&self.memory, post, &mut self.counters)?;
            }
        }
        let sends = qp
            .sq
            .waiting
            .iter()
            .take_while(|wqe| precedes(wqe.index, sq_end))
            .count();
        let receives = match precedes(qp.rq.oldest(), rq_end) {
            true => rq_end.wrapping_sub(qp.rq.oldest()).into(),
            false => 0,
        };
        self.flush(qpn, sends, receives);
        Ok(())
    }

    /// Stops a QP of the adapter's own accord, and tells the driver why.
    pub fn abort_qp(&mut self, qpn: u32, cause: AsyncType) {
        if self
            .qps
            .find(qpn)
            .is_some_and(|qp| !matches!(qp.state, State::Stopped))
        {
            self.post_async(cause, qpn);
            self.stop_qp(qpn);
        }
    }

    /// Stops a QP, and flushes all that has been rung in.
    pub fn stop_qp(&mut self, qpn: u32) {
        let Some(qp) = self.qps.find_mut(qpn) else {
            return;
        };
        qp.state = State::Stopped;
        let (sends, receives) = (qp.sq.waiting.len(), qp.rq.waiting.len());
        let retired = qp.sq.retire(&self.memory);
        self.note_on_qp(qpn, retired);
        self.flush(qpn, sends, receives);
    }

    fn flush(&mut self, qpn: u32, sends: usize, receives: usize) {
        for _ in 0..sends {
            let qp = self.qps.find(qpn).expect("the caller found it");
            let intact = qp
                .next_wqe()
                .map_or(Ok(()), |wqe| qp.check_unchanged(&self.memory, wqe));
            self.note_on_qp(qpn, intact);
            self.finish_send(qpn, Syndrome::Flushed, 0);
        }
        for _ in 0..receives {
            self.finish_receive(
                qpn,
                Delivery::new(Opcode::Receive as u8, Syndrome::Flushed, 0),
            );
        }
    }

    /// Ends a QP's oldest WQE. Only a success may go without a CQE.
    pub fn finish_send(&mut self, qpn: u32, syndrome: Syndrome, length: u32) {
        let Some(qp) = self.qps.find_mut(qpn) else {
            return;
        };
        let Some(wqe) = qp.sq.waiting.pop_front() else {
            return;
        };
        qp.starved = false;
        if syndrome == Syndrome::Success && !wqe.header().signalled() {
            qp.sq.unreported.push(wqe);
            return;
        }
        let (cqn, retired) = (qp.sq.cqn, qp.sq.retire(&self.memory));
        self.note_on_qp(qpn, retired);
        // Drivers index a table with the opcode, so never repeat one that does not exist.
        let opcode = Opcode::from_code(wqe.header().opcode()).unwrap_or(Opcode::Write);
        let delivery = Delivery::new(opcode as u8, syndrome, length);
        self.complete(cqn, (qpn, QueueType::Send, wqe.index), delivery);
    }

    /// Ends a QP's oldest RQE.
    pub fn finish_receive(&mut self, qpn: u32, delivery: Delivery) {
        let Some(qp) = self.qps.find_mut(qpn) else {
            return;
        };
        let Some((index, intact)) = qp.rq.consume(&self.memory) else {
            return;
        };
        let cqn = qp.rq.cqn;
        self.note_on_qp(qpn, intact);
        self.complete(cqn, (qpn, QueueType::Receive, index), delivery);
    }

    #[inline]
    pub fn note_on_qp(&mut self, qpn: u32, result: Checked) {
        if let Err(breach) = result {
            self.report(breach.on(format_args!("QP {qpn}")));
        }
    }
}
