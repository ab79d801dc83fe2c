//! One core's share of the I/O: its queue pairs, their transports, and its block devices.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use drivers::{Completion, DriveQueue};
use erdma::Machine;
use nvmf::QueueId;
use smoltcp::phy;

use crate::accounts::Charge;
use crate::bdev::{DriveChannel, Gauges, Volume, VolumeSpec};
use crate::contention::Contention;
use crate::message::{Event, Message, QueueMessage, Tag};
use crate::net::{Card, CardQueue, FrameRing, Segment};
use crate::qpair::{Queue, Queues};
use crate::request::{self, Stage, State};
use crate::resources::Resources;
use crate::tasks::Tasks;
use crate::transport::{AnyConnection, Connection, Pollers};
use crate::{cancel, fused};

/// How often the pool and the connections are looked over, and the gauges are set.
const REVIEW_MICROS: u64 = 100_000;
/// How many requests try again in one turn. Each moves at most 64 KiB by the CPU.
const RETRIES_PER_TURN: usize = 16;

/// One core's polling loop.
pub struct PollGroup<M: Machine, Q> {
    queues: Queues<M>,
    pollers: Pollers<M>,
    shared: Resources<M, Q>,
    tasks: Tasks,
    /// Its way to the network card, unless the control core runs it and has the card at hand.
    ring: Option<Box<FrameRing>>,
    /// The stopped queues that their transports have let go of, while drives hold their commands.
    released: Vec<QueueId>,
    completed: Vec<Completion>,
    admitted: Vec<(Tag, Charge)>,
    /// The drives past these have never been used.
    polled_drives: usize,
    gauges: Arc<Gauges>,
    contention: Arc<Contention>,
    /// When the last turn began, and whether it had anything to do.
    last_turn: (u64, bool),
    busy_micros: u64,
    next_review: u64,
}

impl<M: Machine, Q: DriveQueue> PollGroup<M, Q> {
    pub(crate) fn new(
        shared: Resources<M, Q>,
        pollers: Pollers<M>,
        ring: Option<FrameRing>,
        gauges: Arc<Gauges>,
        contention: Arc<Contention>,
    ) -> Self {
        Self {
            queues: Queues::new(),
            pollers,
            shared,
            tasks: Tasks::default(),
            ring: ring.map(Box::new),
            released: Vec::new(),
            completed: Vec::new(),
            admitted: Vec::new(),
            polled_drives: 0,
            gauges,
            contention,
            last_turn: (0, false),
            busy_micros: 0,
            next_review: 0,
        }
    }

    /// Takes one bounded turn. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        self.begin_turn(now);
        // Counted first, since a frame must not overtake the message that opens its queue.
        let frames = self.ring.as_ref().map_or(0, |ring| ring.arrived());
        let mut busy = self.take_messages();
        if frames > 0 {
            self.take_frames(frames);
        }
        let is_contended = self.contention.is_on(self.last_turn.0);
        let has_found =
            (self.pollers).poll(&mut self.queues, is_contended, &mut self.shared) | (frames > 0);
        busy |= has_found | self.serve_waiting() | self.poll_drives(has_found) | self.flush();
        if let Some(ring) = &mut self.ring {
            busy |= self
                .pollers
                .send_frames(&mut self.queues, &mut self.shared, &mut **ring);
        }
        if !self.released.is_empty() {
            self.close_drained();
        }
        if self.shared.devices.pool.end_turn(now, !busy) {
            self.hold_buffers();
        }
        self.last_turn.1 = busy;
        busy
    }

    /// The same for a group that has a queue of the card. It must then always be called so.
    pub fn step_with(&mut self, now: Duration, card: &mut CardQueue<impl Card>) -> bool {
        // Nothing is sent through the ring any more, or the card would steer the answer that way.
        if self.ring.is_some() {
            card.ring = self.ring.take();
        }
        let passed_on = card.ring.as_ref().map_or(0, |ring| ring.arrived());
        let has_frames = passed_on > 0 || card.frame_waiting();
        if has_frames {
            self.take_from_card(now, card, passed_on);
        }
        let busy = self.step(now);
        let has_moved = has_frames | self.send_frames(&mut card.sender());
        if has_moved {
            card.flush();
            self.last_turn.1 = true;
        }
        busy | has_moved
    }

    #[inline(never)]
    fn take_from_card(&mut self, now: Duration, card: &mut CardQueue<impl Card>, passed_on: usize) {
        self.begin_turn(now);
        // A frame must not overtake the message that opens its queue.
        self.take_messages();
        card.receive(now, passed_on, |segment, frame, answer| {
            let id = self.pollers.tcp.find(segment);
            id.map(|id| self.receive_frame(now, id, segment, frame, answer))
                .is_some()
        });
    }

    /// Takes a TCP segment straight from the card.
    pub(crate) fn receive_frame(
        &mut self,
        now: Duration,
        id: QueueId,
        segment: &Segment,
        frame: &[u8],
        answer: impl phy::TxToken,
    ) {
        self.begin_turn(now);
        if let Some(queue) = self.queues.get(id) {
            self.pollers
                .tcp
                .receive(queue, segment, frame, answer, &mut self.shared);
        }
    }

    /// Gives the card a turn's share of TCP segments. Returns whether there were any.
    #[inline]
    pub(crate) fn send_frames(&mut self, card: &mut impl phy::Device) -> bool {
        self.pollers
            .send_frames(&mut self.queues, &mut self.shared, card)
    }

    #[inline(never)]
    fn take_frames(&mut self, count: usize) {
        let Some(mut ring) = self.ring.take() else {
            return;
        };
        ring.receive(count, |id, segment, frame, answer| {
            self.receive_frame(self.shared.now, id, segment, frame, answer);
        });
        self.ring = Some(ring);
    }

    #[inline(always)]
    fn begin_turn(&mut self, now: Duration) {
        let micros = now.as_micros() as u64;
        (self.shared.now, self.shared.micros) = (now, micros as u32);
        let last = mem::replace(&mut self.last_turn.0, micros);
        if self.last_turn.1 {
            self.busy_micros += micros.wrapping_sub(last);
        }
        if micros >= self.next_review {
            self.next_review = micros + REVIEW_MICROS;
            self.review();
        }
    }

    #[cold]
    fn review(&mut self) {
        self.stop_stalled();
        for event in self
            .queues
            .iter_mut()
            .filter_map(|it| it.qpair.take_moved())
        {
            self.shared.control.offer(event);
        }
        let Resources {
            devices,
            accounts,
            now,
            ..
        } = &mut self.shared;
        devices.pool.shrink(*now);
        // Even a drive that serves nothing tells of its health and size, and may be unplugged.
        for drive in &mut devices.drives[self.polled_drives..] {
            drive.channel.poll(*now, &mut self.completed);
        }
        self.gauges.pool_pages.set(devices.pool.size() as u64);
        self.gauges.pool_pages_in_use.set(accounts.pages_held());
        self.gauges.pool_pages_max.set(accounts.max_pages());
        self.gauges.busy_nanos.set(self.busy_micros * 1000);
    }

    /// A command holds its buffer until its data has moved, and its host decides when that is. A
    /// connection that keeps nobody else waiting is left alone, so it outlasts a brief outage.
    fn stop_stalled(&mut self) {
        let (accounts, now) = (&self.shared.accounts, self.shared.now);
        let waiting: Vec<_> = accounts.waiting().collect();
        let mut lacking_memory = Vec::new();
        for tag in self.shared.retries.fronts() {
            let request = self
                .queues
                .get(tag.queue)
                .map(|it| &it.requests[usize::from(tag.slot)]);
            let lacking = request.filter(|it| it.state == State::AwaitingMemory);
            lacking_memory.extend(lacking.map(|it| accounts.owner(it.charge.account)));
        }
        if waiting.is_empty() && lacking_memory.is_empty() {
            return;
        }
        let stalled = self.queues.iter_mut().filter_map(|Queue { qpair, .. }| {
            let (id, account) = (qpair.id, qpair.account);
            let is_in_the_way = || {
                waiting
                    .iter()
                    .any(|&it| accounts.is_in_the_way(account, it))
                    || lacking_memory
                        .iter()
                        .any(|&it| it != accounts.owner(account))
            };
            (qpair.has_stalled(now) && is_in_the_way()).then_some(id)
        });
        for id in stalled.collect::<Vec<_>>() {
            self.shared.control.send(Event::Stalled(id));
            self.stop(id);
        }
    }

    /// Keeps slow readers of RAM from holding up its writers.
    #[cold]
    fn hold_buffers(&mut self) {
        let pool = &mut self.shared.devices.pool;
        for Queue { qpair, requests } in self.queues.iter_mut() {
            qpair
                .connection
                .for_each_payload(|payload| pool.hold(payload));
            for request in requests.iter_mut().filter(|it| it.state != State::Free) {
                request.buffer.iter_mut().for_each(|it| pool.hold(it));
                let spare = request.io().and_then(|io| io.job.spare_mut());
                spare.into_iter().for_each(|it| pool.hold(it));
            }
        }
    }

    #[inline]
    pub(crate) fn take_messages(&mut self) -> bool {
        let mut busy = false;
        while let Some(message) = self.shared.control.receive() {
            self.take_message(message);
            busy = true;
        }
        busy
    }

    #[inline(never)]
    fn take_message(&mut self, message: Message<M>) {
        match message {
            Message::Open(id, new) => {
                let queue = self
                    .queues
                    .insert(Queue::new(id, *new, &mut self.shared.accounts));
                self.shared.control.send(Event::Opened(id));
                self.pollers.add(queue, &mut self.shared);
            }
            Message::Queue(id, message) => {
                let open = self
                    .queues
                    .get(id)
                    .filter(|it| it.qpair.connection.is_open());
                open.into_iter()
                    .zip([message])
                    .for_each(|(queue, message)| tell(queue, message, &mut self.shared));
            }
            Message::Stop(id) => self.stop(id),
            Message::Release(id, buffers) => {
                buffers.into_iter().for_each(|it| self.shared.reclaim(it));
                self.released.push(id);
            }
            Message::SetVolume(index, spec) => self.set_volume(index, spec.map(|it| *it)),
            Message::PollDrive(drive) => {
                self.polled_drives = self.polled_drives.max(drive as usize + 1);
            }
            Message::Task(ticket, task) => {
                self.tasks
                    .start(ticket, task, self.pollers.backlog_turns(), &mut self.shared);
            }
            Message::LabelIo(ticket, io) => self.tasks.start_io(ticket, *io),
            Message::AddDrive(channel) => (self.shared.devices.drives)
                .extend(channel.downcast().map(|it: Box<DriveChannel<Q>>| *it)),
            Message::Transport(message) => {
                self.pollers
                    .take_message(message, &mut self.queues, &mut self.shared)
            }
        }
    }

    pub(crate) fn set_volume(&mut self, index: u32, spec: Option<VolumeSpec<M>>) {
        let Resources {
            volumes,
            devices,
            accounts,
            ..
        } = &mut self.shared;
        volumes.resize_with(volumes.len().max(index as usize + 1), Volume::vacant);
        let volume = &mut volumes[index as usize];
        volume.set(spec, &mut devices.pool);
        volume.lane = accounts.lane_for(volume.lane);
        self.polled_drives = self.polled_drives.max(volume.reach());
    }

    /// Moves the request on from where it has waited, and gives its states before and after.
    fn wake(&mut self, Tag { queue, slot }: Tag) -> Option<(State, State)> {
        let queue = self.queues.get(queue)?;
        let before = queue.requests[usize::from(slot)].state;
        request::resume(queue, slot, before.next_stage(), &mut self.shared);
        Some((before, queue.requests[usize::from(slot)].state))
    }

    /// Returns whether any request has got further.
    #[inline]
    fn serve_waiting(&mut self) -> bool {
        let shared = &self.shared;
        let is_empty = shared.throttled.is_empty()
            && shared.retries.is_empty()
            && shared.half_fused.is_empty();
        (!is_empty || shared.accounts.has_waiting()) && self.serve_lists()
    }

    #[inline(never)]
    fn serve_lists(&mut self) -> bool {
        let (now, mut busy) = (self.shared.now, false);
        for place in (0..self.shared.throttled.len()).rev() {
            let volume = self.shared.throttled[place] as usize;
            while let Some(tag) = self.shared.volumes[volume].throttle.next_due(now) {
                // A long command goes back in line with each piece, and must not take the turn.
                if self
                    .wake(tag)
                    .is_some_and(|(before, _)| before == State::Pacing)
                {
                    busy = true;
                    break;
                }
            }
            if self.shared.volumes[volume].throttle.is_empty() {
                self.shared.throttled.swap_remove(place);
            }
        }
        let mut admitted = mem::take(&mut self.admitted);
        self.shared.accounts.admit(&mut admitted);
        for (tag, charge) in admitted.drain(..) {
            if let Some(queue) = self.queues.get(tag.queue) {
                queue.requests[usize::from(tag.slot)].charge = charge;
            }
            self.wake(tag);
        }
        self.admitted = admitted;
        for _ in 0..RETRIES_PER_TURN {
            let Some(tag) = self.shared.retries.pop() else {
                break;
            };
            busy |= self
                .wake(tag)
                .is_some_and(|(before, after)| before != after || after == State::Yielded);
        }
        for id in mem::take(&mut self.shared.half_fused) {
            let Some(queue) = self.queues.get(id) else {
                continue;
            };
            match &queue.qpair.first_half {
                Some(first) if now < first.deadline => self.shared.half_fused.push(id),
                _ => fused::fail_first_half(queue, &mut self.shared),
            }
        }
        busy
    }

    #[inline]
    fn poll_drives(&mut self, has_found_capsules: bool) -> bool {
        let (mut busy, mut has_waiting) = (false, false);
        for drive in 0..self.polled_drives {
            let channel = &mut self.shared.devices.drives[drive];
            busy |= channel.channel.poll(self.shared.now, &mut self.completed);
            has_waiting |= !channel.waiting.is_empty();
        }
        // Tasks come before requests, which would take all the room that the drives have just made.
        if !self.tasks.is_empty() {
            busy |= self.tasks.advance(has_found_capsules, &mut self.shared);
        }
        if has_waiting {
            (0..self.polled_drives).for_each(|drive| busy |= self.serve_drive(drive));
        }
        if !self.completed.is_empty() {
            self.take_completions();
            return true;
        }
        busy
    }

    #[inline(never)]
    fn serve_drive(&mut self, drive: usize) -> bool {
        let mut busy = false;
        while let Some(&tag) = self.shared.devices.drives[drive].waiting.front()
            && self
                .wake(tag)
                .is_none_or(|(_, after)| after != State::AwaitingDrive)
        {
            self.shared.devices.drives[drive].waiting.pop();
            busy = true;
        }
        busy
    }

    #[inline(never)]
    fn take_completions(&mut self) {
        for completion in self.completed.drain(..) {
            let Tag { queue, slot } = Tag::decode(completion.tag);
            if Tasks::owns(&completion) {
                self.tasks.complete(completion, &mut self.shared);
            } else if let Some(queue) = self.queues.get(queue) {
                request::complete(queue, slot, completion, &mut self.shared);
            }
        }
    }

    /// Posts what waited for the transports, and rings each queue's doorbells once.
    #[inline]
    fn flush(&mut self) -> bool {
        let busy = !self.shared.touched.is_empty();
        while let Some(id) = self.shared.touched.pop() {
            let Some(queue) = self.queues.get(id) else {
                continue;
            };
            if queue.qpair.has_waiting() {
                post_waiting(queue, &mut self.shared);
            }
            let qpair = &mut queue.qpair;
            qpair.is_touched = false;
            // A keep-alive on an admin queue is no reason to hold other hosts back.
            if qpair.view.is_some() {
                self.contention.note(qpair.host_name, self.last_turn.0);
            }
            if !self.pollers.flush(qpair, &mut self.shared.control) {
                self.stop(id);
            }
        }
        busy
    }

    /// Starts nothing more for the queue, and hands its connection to the control core.
    #[cold]
    fn stop(&mut self, id: QueueId) {
        let Some(queue) = self
            .queues
            .get(id)
            .filter(|it| it.qpair.connection.is_open())
        else {
            return;
        };
        self.pollers.remove(&queue.qpair);
        let mut connection = mem::replace(&mut queue.qpair.connection, AnyConnection::Closed);
        connection.for_each_payload(|payload| self.shared.devices.pool.hold_for_good(payload));
        cancel::drop_all(queue, &mut self.shared);
        if let Some(event) = queue.qpair.take_moved() {
            self.shared.control.offer(event);
        }
        self.shared
            .control
            .send(Event::Stopped(id, Box::new(connection)));
    }

    /// Frees each released queue of which no drive holds a command any more.
    #[cold]
    fn close_drained(&mut self) {
        self.released.retain(|&id| {
            let Some(queue) = self.queues.remove_if(id, |it| it.qpair.draining == 0) else {
                return true;
            };
            self.shared.accounts.close(queue.qpair.account);
            // Its memory is back before anyone hears so.
            drop(queue);
            self.shared.control.send(Event::Closed(id));
            false
        });
    }
}

fn tell<M: Machine, Q: DriveQueue>(
    queue: &mut Queue<M>,
    message: QueueMessage,
    shared: &mut Resources<M, Q>,
) {
    shared.touch(&mut queue.qpair);
    match message {
        QueueMessage::Bind(binding) => {
            queue.qpair.bind(binding, &mut shared.accounts);
            cancel::review(queue, shared);
        }
        QueueMessage::Respond(slot, outcome) => request::answer(queue, slot, outcome, shared),
        QueueMessage::Forget(slot) => {
            let request = &mut queue.requests[usize::from(slot)];
            request.settle(false, shared);
            request.state = State::Free;
            queue.qpair.input.take_if(|it| *it == slot);
            queue.qpair.connection.forget(&queue.qpair.slots, slot);
        }
        QueueMessage::Abort { command_id, ticket } => {
            let was_aborted = cancel::abort(queue, command_id, shared);
            shared.control.send(Event::Aborted(ticket, was_aborted));
        }
    }
}

#[inline(never)]
fn post_waiting<M: Machine, Q: DriveQueue>(queue: &mut Queue<M>, shared: &mut Resources<M, Q>) {
    let is_still =
        |queue: &Queue<M>, slot: u16, state| queue.requests[usize::from(slot)].state == state;
    while let Some(&slot) = queue.qpair.awaiting_fetch.front() {
        request::resume(queue, slot, Stage::Fetch, shared);
        if is_still(queue, slot, State::AwaitingFetch) {
            break;
        }
        queue.qpair.awaiting_fetch.pop_front();
    }
    while let Some(&slot) = queue.qpair.awaiting_reply.front() {
        request::resume(queue, slot, Stage::Reply, shared);
        if is_still(queue, slot, State::AwaitingReply) {
            break;
        }
        queue.qpair.awaiting_reply.pop_front();
    }
    while queue.qpair.input.is_none()
        && let Some(slot) = queue.qpair.awaiting_input.pop_front()
    {
        request::resume(queue, slot, Stage::Admit, shared);
    }
}

#[cfg(test)]
mod tests;
