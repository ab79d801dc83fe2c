//! The reference for one namespace's reservation: the states that it may be in, given what the hosts
//! have sent and been told, and the spans in which a host was surely fenced.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::harness::{DO_NOT_RETRY, INVALID_FIELD, Request, SUCCESS};
use crate::reference::{MOST_HOSTS, NEVER, Tick};
use crate::scene::{Checked, Promise};
use crate::workload::Doubt;

pub const CONFLICT: u16 = 0x083 | DO_NOT_RETRY;
const HOSTS: usize = MOST_HOSTS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A reservation type from 1 to 4. The even ones exclude reads, and the last two admit registrants.
type Kind = u8;

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Register,
    Unregister,
    Acquire(Kind),
    /// With the host whose key it names, and whether it is Preempt and Abort.
    Preempt(Kind, usize, bool),
    Release(Kind),
    Clear,
}

impl Order {
    pub fn request(self, host: usize) -> Request {
        const PERSIST_THROUGH_POWER_LOSS: u32 = 3 << 30;
        let key = |host: usize| host as u64 + 1;
        let with = |kind: Kind, action: u32| u32::from(kind) << 8 | action;
        let (opcode, control, keys) = match self {
            Self::Register => (0x0d, PERSIST_THROUGH_POWER_LOSS, vec![0, key(host)]),
            Self::Unregister => (0x0d, 1, vec![key(host), 0]),
            Self::Acquire(kind) => (0x11, with(kind, 0), vec![key(host), 0]),
            Self::Preempt(kind, victim, aborts) => (
                0x11,
                with(kind, 1 + u32::from(aborts)),
                vec![key(host), key(victim)],
            ),
            Self::Release(kind) => (0x15, with(kind, 0), vec![key(host)]),
            Self::Clear => (0x15, 1, vec![key(host)]),
        };
        let keys = Vec::from_iter(keys.into_iter().flat_map(u64::to_le_bytes));
        Request::new(opcode).dword::<10>(control).send(keys)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct State {
    registered: [bool; HOSTS],
    /// The holder and the type.
    held: Option<(usize, Kind)>,
}

impl State {
    fn denies(self, host: usize, access: Access) -> bool {
        self.held.is_some_and(|(holder, kind)| {
            let is_admitted = holder == host || kind >= 3 && self.registered[host];
            !is_admitted && (access == Access::Write || kind.is_multiple_of(2))
        })
    }

    /// The rules of NVMe 1.4, section 8.8. An error is the command's status.
    fn after(mut self, host: usize, order: Order) -> Result<Self, u16> {
        let holder = self.held.map(|(holder, _)| holder);
        match order {
            Order::Register => self.registered[host] = true,
            _ if !self.registered[host] => return Err(CONFLICT),
            Order::Unregister => {
                self.registered[host] = false;
                self.held.take_if(|_| holder == Some(host));
            }
            Order::Acquire(kind) if self.held.is_none_or(|it| it == (host, kind)) => {
                self.held = Some((host, kind));
            }
            Order::Preempt(kind, victim, _) if self.registered[victim] => {
                self.registered[victim] = false;
                if holder == Some(victim) {
                    self.held = Some((host, kind));
                }
            }
            Order::Acquire(_) | Order::Preempt(..) => return Err(CONFLICT),
            Order::Release(_) if holder != Some(host) => {}
            Order::Release(kind) if self.held == Some((host, kind)) => self.held = None,
            Order::Release(_) => return Err(INVALID_FIELD),
            Order::Clear => self = Self::default(),
        }
        Ok(self)
    }
}

/// A command that may take effect at any moment.
struct Pending {
    sent: Tick,
    host: usize,
    order: Order,
    /// Once its connection has died.
    doubt: Option<Doubt>,
}

/// What is known of one host's reads, or of its writes.
#[derive(Clone, Default)]
struct Standing {
    /// The last moment at which they may have been denied.
    denied_at: Option<Tick>,
    /// From the success of a command that shut them out, to the sending of one that may let them in.
    fences: Vec<(Tick, Tick)>,
}

pub struct Reservation {
    possible: BTreeSet<State>,
    pending: Vec<Pending>,
    /// The command that was sent last, and what was possible before it, until any other is answered.
    latest: Option<(Tick, BTreeSet<State>)>,
    last_power_cut: Option<Tick>,
    /// By host, then by [`Access`].
    standings: [[Standing; 2]; HOSTS],
}

impl Reservation {
    pub fn new() -> Self {
        Self {
            possible: [State::default()].into(),
            pending: Vec::new(),
            latest: None,
            last_power_cut: None,
            standings: Default::default(),
        }
    }

    /// Whether a command from that moment on may have met a conflict.
    pub fn may_deny(&self, host: usize, access: Access, since: Tick) -> bool {
        self.standings[host][access as usize].denied_at >= Some(since)
    }

    /// Whether the host was fenced all the time from one moment to the other.
    pub fn fences(&self, host: usize, access: Access, (from, to): (Tick, Tick)) -> bool {
        let mut fences = self.standings[host][access as usize].fences.iter();
        fences.any(|&(start, end)| start <= from && to <= end)
    }

    pub fn has_fenced_since_before_a_cut(&self, host: usize, access: Access, now: Tick) -> bool {
        (self.last_power_cut).is_some_and(|cut| self.fences(host, access, (cut, now)))
    }

    pub fn is_held_by(&self, host: usize) -> bool {
        (self.possible.iter()).all(|state| state.held.is_some_and(|(holder, _)| holder == host))
    }

    /// Whether a host still waits for the answer to the last command.
    pub fn is_busy(&self) -> bool {
        let latest = self.latest.as_ref().map(|(sent, _)| *sent);
        (self.pending.iter()).any(|it| Some(it.sent) == latest && it.doubt.is_none())
    }

    /// Mostly a command that will succeed, and shut some host out or let it in again.
    pub fn any_order(&self, host: usize, rng: &mut Rng) -> Order {
        let state = *rng.choice(&self.possible).unwrap();
        let (kind, other) = (rng.u8(1..=4), (host + rng.usize(1..HOSTS)) % HOSTS);
        match (state.held, rng.u8(..12)) {
            (_, 0) => Order::Unregister,
            (_, 1) => Order::Preempt(kind, other, rng.bool()),
            _ if !state.registered[host] => Order::Register,
            (Some(_), 2) => Order::Clear,
            (None, _) | (_, 3) => Order::Acquire(kind),
            (Some((holder, held)), _) if holder == host => Order::Release(held),
            (Some((holder, _)), _) => Order::Preempt(kind, holder, rng.bool()),
        }
    }

    /// Forgets the unanswered commands that can no longer take effect.
    pub fn retire(&mut self, is_noticed: impl Fn(&Doubt) -> bool) {
        (self.pending).retain(|it| !it.doubt.as_ref().is_some_and(&is_noticed));
    }

    pub fn send(&mut self, host: usize, order: Order, sent: Tick) {
        self.latest = Some((sent, self.possible.clone()));
        self.pending.push(Pending {
            sent,
            host,
            order,
            doubt: None,
        });
        self.update(sent);
    }

    pub fn unanswered(&mut self, sent: Tick, doubt: Doubt) {
        if let Some(pending) = self.pending.iter_mut().find(|it| it.sent == sent) {
            pending.doubt = Some(doubt);
        }
    }

    /// The store has failed the command. It stays pending, as a power cut may yet bring it into force.
    pub fn was_not_saved(&mut self) {
        self.latest = None;
    }

    /// Returns whether a host is now fenced that was not.
    pub fn answered(&mut self, sent: Tick, status: u16, now: Tick) -> Checked<bool> {
        let Some(index) = self.pending.iter().position(|it| it.sent == sent) else {
            return Ok(false);
        };
        let Pending { host, order, .. } = self.pending.swap_remove(index);
        // Of commands that overlap, either may have come first, so their answers prove nothing.
        let Some((_, before)) = self.latest.take().filter(|(latest, _)| *latest == sent) else {
            return Ok(false);
        };
        let outcomes = before.iter().map(|state| state.after(host, order));
        if !outcomes
            .clone()
            .any(|it| it.err().unwrap_or(SUCCESS) == status)
        {
            return Err(Promise::NoBrokenFence.broken(format_args!(
                "{order:?} of host {host} ended with {status:#x}, in one of the states {before:?}"
            )));
        }
        // A refusal may rest on a state that is not yet durable, so it rules none out.
        self.possible = match status {
            SUCCESS => outcomes.flatten().collect(),
            _ => before,
        };
        self.update(now);
        let shuts_out = matches!(order, Order::Acquire(_) | Order::Preempt(..));
        Ok(status == SUCCESS && shuts_out && self.raise_fences(now))
    }

    pub fn power_was_cut(&mut self, is_durable: bool, now: Tick) {
        (self.pending, self.latest) = (Vec::new(), None);
        self.last_power_cut = Some(now);
        if !is_durable {
            self.possible = [State::default()].into();
            self.update(now);
        }
    }

    /// Adds the states that the pending commands may lead to, in any order.
    fn update(&mut self, now: Tick) {
        let mut unexplored = Vec::from_iter(self.possible.iter().copied());
        while let Some(state) = unexplored.pop() {
            let next = (self.pending.iter()).flat_map(|it| state.after(it.host, it.order));
            unexplored.extend(next.filter(|&it| self.possible.insert(it)));
        }
        self.each_standing(|standing, may_deny, must_deny| {
            standing.denied_at = match may_deny {
                true => Some(NEVER),
                false => standing.denied_at.min(Some(now)),
            };
            if let Some((_, end)) = standing.fences.last_mut().filter(|_| !must_deny) {
                *end = now.min(*end);
            }
        });
    }

    fn raise_fences(&mut self, now: Tick) -> bool {
        let mut any = false;
        self.each_standing(|standing, _, must_deny| {
            if must_deny && standing.fences.last().is_none_or(|&(_, end)| end != NEVER) {
                standing.fences.push((now, NEVER));
                any = true;
            }
        });
        any
    }

    /// Tells `visit` whether any possible state denies the access, and whether all do.
    fn each_standing(&mut self, mut visit: impl FnMut(&mut Standing, bool, bool)) {
        for (host, standings) in self.standings.iter_mut().enumerate() {
            for (standing, access) in standings.iter_mut().zip([Access::Read, Access::Write]) {
                let denials = self.possible.iter().filter(|it| it.denies(host, access));
                let count = denials.count();
                visit(standing, count > 0, count == self.possible.len());
            }
        }
    }
}
