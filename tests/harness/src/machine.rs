//! The machine that the appliance runs on.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use drivers::{Drive, DriveQueue};
use erdma::smoltcp::{phy, time::Instant};
use erdma_model::{Function, Port, Steering};
use kernel::{CardQueue, Control, Hardware, PollGroup};

/// The MAC address of the machine at 192.0.2.`number`.
pub fn mac(number: u8) -> [u8; 6] {
    [0x52, 0x54, 0, 0, 0, number]
}

/// A machine with one core, whose `adapter` has `memory` bytes of frames.
pub fn hardware<Q>(
    adapter: &Function,
    memory: usize,
    card: Card,
    drives: Vec<Drive<Q>>,
) -> Hardware<Function, Card, Q> {
    Hardware {
        adapter: adapter.clone(),
        has_adapter: true,
        card,
        other_cards: Vec::new(),
        drives,
        cores: 1,
        free_memory: memory as u64,
        boot_id: 0,
        random: |bytes| {
            fastrand::fill(bytes);
            true
        },
    }
}

/// A polling core.
pub struct Worker<Q> {
    group: PollGroup<Function, Q>,
    queue: Option<(CardQueue<Card>, Port)>,
}

impl<Q: DriveQueue> Worker<Q> {
    /// Each gets a queue of the `card`, if that has a way of `steering`.
    pub fn all(
        groups: Vec<PollGroup<Function, Q>>,
        control: &mut Control<Function, Card, Q>,
        (card, steering): (&Card, Option<Steering>),
    ) -> Vec<Self> {
        let more = steering.map_or(0, |_| groups.len());
        let ports = card
            .port
            .add_queues(more, steering.unwrap_or(Steering::Following));
        let mut queues = ports.into_iter().map(|port| {
            let own = Card {
                port: port.clone(),
                ..card.clone()
            };
            (control.add_card_queue(own), port)
        });
        let worker = |group| Self {
            group,
            queue: queues.next(),
        };
        groups.into_iter().map(worker).collect()
    }

    pub fn frame_waiting(&self) -> bool {
        self.queue.as_ref().is_some_and(|it| it.1.has_frame())
    }

    pub fn step(&mut self, now: Duration) -> bool {
        match &mut self.queue {
            Some((queue, _)) => self.group.step_with(now, queue),
            None => self.group.step(now),
        }
    }
}

/// The appliance's network card.
#[derive(Clone)]
pub struct Card {
    port: Port,
    link_is_up: Rc<Cell<bool>>,
    /// Whether this turn has had its one frame, if frames come one in a turn.
    trickle: Rc<Cell<Option<bool>>>,
    losses: Rc<RefCell<Losses>>,
}

/// Says of each frame that the appliance sends whether it is lost.
type Losses = Option<Box<dyn FnMut(&[u8]) -> bool>>;

pub struct Sender<'a>(<Port as phy::Device>::TxToken<'a>, &'a RefCell<Losses>);

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let Some(is_lost) = &mut *self.1.borrow_mut() else {
            return self.0.consume(len, fill);
        };
        let mut frame = vec![0; len];
        let result = fill(&mut frame);
        if !is_lost(&frame) {
            self.0.consume(len, |room| room.copy_from_slice(&frame));
        }
        result
    }
}

impl Card {
    pub fn new(port: Port) -> Self {
        Self {
            port,
            link_is_up: Rc::new(true.into()),
            trickle: Rc::default(),
            losses: Rc::default(),
        }
    }

    pub fn lose(&self, is_lost: impl FnMut(&[u8]) -> bool + 'static) {
        self.losses.replace(Some(Box::new(is_lost)));
    }

    pub fn trickle(&self) {
        self.trickle.set(Some(false));
    }

    pub fn set_link(&self, up: bool) {
        self.link_is_up.set(up);
        self.port.set_link(up);
    }
}

impl phy::Device for Card {
    type RxToken<'a> = <Port as phy::Device>::RxToken<'a>;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        if self.trickle.get() == Some(true) {
            return None;
        }
        self.trickle.update(|it| it.map(|_| true));
        let (frame, room) = self.port.receive(now)?;
        Some((frame, Sender(room, &self.losses)))
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        Some(Sender(self.port.transmit(now)?, &self.losses))
    }

    fn capabilities(&self) -> phy::DeviceCapabilities {
        self.port.capabilities()
    }
}

impl kernel::Card for Card {
    fn mac(&self) -> [u8; 6] {
        self.port.mac()
    }

    fn link_is_up(&self) -> bool {
        self.link_is_up.get()
    }

    fn frame_waiting(&self) -> bool {
        self.trickle.update(|it| it.map(|_| false));
        self.port.has_frame()
    }
}
