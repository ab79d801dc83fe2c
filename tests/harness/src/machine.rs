//! The machine that the appliance runs on.

use std::cell::Cell;
use std::rc::Rc;

use drivers::Drive;
use erdma::smoltcp::{phy, time::Instant};
use erdma_model::{Function, Port};
use kernel::Hardware;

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

/// The appliance's network card.
#[derive(Clone)]
pub struct Card {
    port: Port,
    link_is_up: Rc<Cell<bool>>,
    /// Whether this turn has had its one frame, if frames come one in a turn.
    trickle: Rc<Cell<Option<bool>>>,
}

impl Card {
    pub fn new(port: Port) -> Self {
        Self {
            port,
            link_is_up: Rc::new(true.into()),
            trickle: Rc::default(),
        }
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
    type TxToken<'a> = <Port as phy::Device>::TxToken<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        if self.trickle.get() == Some(true) {
            return None;
        }
        self.trickle.update(|it| it.map(|_| true));
        self.port.receive(now)
    }

    fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
        self.port.transmit(now)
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
