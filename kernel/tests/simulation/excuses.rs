//! What a fault of the appliance may do to connections, over which transport, and for how long.
//!
//! An excuse is granted when its fault strikes, and not when it is armed.

use std::time::Duration;

use crate::harness::{DO_NOT_RETRY, SEQUENCE_ERROR, seconds};

/// A host has noticed a loss by this long after it, as it gives up a Connect sooner.
const NOTICE: Duration = seconds(14);
/// A refusal is sent at once, but in RoCEv2 mode it may have to be asked for again.
const REFUSAL_NOTICE: Duration = seconds(3);
const CONNECT_INVALID_PARAMETERS: u16 = 0x182 | DO_NOT_RETRY;
/// What an I/O queue's Connect may end with, if its controller is gone or going.
pub const CONTROLLER_LOST: [u16; 2] = [CONNECT_INVALID_PARAMETERS, SEQUENCE_ERROR];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Iwarp,
    Roce,
    Tcp,
}

pub const RDMA: &[Transport] = &[Transport::Iwarp, Transport::Roce];
pub const EVERY_TRANSPORT: &[Transport] = &[Transport::Iwarp, Transport::Roce, Transport::Tcp];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// A connection that is being made is refused.
    Refusal,
    /// Any connection ends or falls silent, and a Connect gets a status of [`CONTROLLER_LOST`].
    Loss,
    /// The appliance does not hear of a close. The old queue then keeps its id, so that a Connect
    /// gets Command Sequence Error, and its writes are not fenced.
    MissedClose,
}

struct Excuse {
    harm: Harm,
    transports: &'static [Transport],
    from: Duration,
    until: Duration,
}

#[derive(Default)]
pub struct Excuses(Vec<Excuse>);

impl Excuses {
    pub fn grant(
        &mut self,
        harm: Harm,
        transports: &'static [Transport],
        (from, lasts): (Duration, Duration),
    ) {
        self.0.push(Excuse {
            harm,
            transports,
            from,
            until: from + lasts,
        });
    }

    /// The adapter has been reset, which cures whatever ailed it.
    pub fn end_adapter_faults(&mut self, now: Duration) {
        for excuse in self
            .0
            .iter_mut()
            .filter(|it| it.transports != EVERY_TRANSPORT)
        {
            excuse.until = excuse.until.min(now);
        }
    }

    fn of(&self, harm: Harm, transport: Transport) -> impl Iterator<Item = &Excuse> {
        (self.0.iter()).filter(move |it| it.harm == harm && it.transports.contains(&transport))
    }

    /// Whether a host may find `now` that a controller which it began at `begun` is lost.
    pub fn allow_loss(&self, transport: Transport, begun: Duration, now: Duration) -> bool {
        (self.of(Harm::Loss, transport)).any(|it| begun <= it.until && now <= it.until + NOTICE)
    }

    /// Whether a host may find `now` that a connection which it `dialled` then is refused.
    pub fn allow_refusal(&self, transport: Transport, dialled: Duration, now: Duration) -> bool {
        let mut refusals = self.of(Harm::Refusal, transport);
        refusals.any(|it| dialled <= it.until && now <= it.until + REFUSAL_NOTICE)
    }

    /// Whether the appliance may have been deaf to a close at some time in this span.
    pub fn allow_missed_close(&self, transport: Transport, from: Duration, to: Duration) -> bool {
        (self.of(Harm::MissedClose, transport)).any(|it| it.from <= to && from <= it.until)
    }
}

#[test]
fn an_excuse_ends_and_keeps_to_its_transport() {
    let mut excuses = Excuses::default();
    excuses.grant(Harm::Loss, RDMA, (seconds(10), seconds(20)));
    let allows = |excuses: &Excuses, transport, begun, now| {
        excuses.allow_loss(transport, seconds(begun), seconds(now))
    };
    assert!(allows(&excuses, Transport::Iwarp, 25, 31));
    assert!(!allows(&excuses, Transport::Tcp, 25, 31));
    assert!(!allows(&excuses, Transport::Iwarp, 31, 31));
    assert!(!allows(&excuses, Transport::Iwarp, 0, 60));
    excuses.end_adapter_faults(seconds(12));
    assert!(!allows(&excuses, Transport::Iwarp, 25, 25));
}
