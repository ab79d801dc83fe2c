//! Pairs QPs as their drivers hand TCP connections over.

use erdma::abi::command::{CreateQp, IwarpState, ModifyQp};

use super::compat::is_compatible;
use super::{QpId, Wire};
use crate::device::{Answer, State};
use crate::violation::{Checked, breach, require};

/// Cookies are unique on the fabric, fit 20 bits, and start above every QPN so that a driver
/// cannot get by with the one for the other.
const FIRST_COOKIE: u32 = 0x1_0000;
const COOKIE_COUNT: usize = (1 << 20) - FIRST_COOKIE as usize;

#[derive(Default)]
pub(super) struct Cookies {
    /// The QP that each cookie was last given to. It may be gone.
    issued: Vec<QpId>,
    next: usize,
}

impl Cookies {
    fn issued_to(&self, cookie: u32) -> Option<QpId> {
        self.issued
            .get(cookie.checked_sub(FIRST_COOKIE)? as usize)
            .copied()
    }
}

/// What a connected QP finds at the other end.
pub(super) enum Peer {
    Ready { id: QpId, pd: u32 },
    NotYet,
    Gone,
}

impl Wire {
    pub(super) fn by_cookie(&self, cookie: u32) -> Option<QpId> {
        let id = self.cookies.issued_to(cookie)?;
        (self.qp(id)?.cookie == cookie).then_some(id)
    }

    /// The other end of a connection that the QP `us`, with `cookie`, has.
    pub(super) fn peer(&self, us: QpId, cookie: u32, connection: &ModifyQp) -> Peer {
        if is_compatible(us.qpn, connection) {
            return self.peer_by_number(us, connection);
        }
        let found = self
            .by_cookie(connection.peer_cookie)
            .and_then(|id| Some((id, self.qp(id)?)));
        let Some((id, peer)) = found else {
            return Peer::Gone;
        };
        match peer.state {
            State::Idle => Peer::NotYet,
            State::Connected(theirs) if theirs.peer_cookie == cookie => {
                Peer::Ready { id, pd: peer.pd }
            }
            _ => Peer::Gone,
        }
    }

    pub(super) fn create_qp(&mut self, device: usize, command: CreateQp) -> Checked<Answer> {
        let cookie_at = |slot: usize| FIRST_COOKIE + slot as u32;
        let mut slots = (self.cookies.next..COOKIE_COUNT).chain(0..self.cookies.next);
        let Some(slot) = slots.find(|&slot| self.by_cookie(cookie_at(slot)).is_none()) else {
            return Ok(None);
        };
        let qpn = self.devices[device].create_qp(command, cookie_at(slot))?;
        let id = QpId { device, qpn };
        match self.cookies.issued.get_mut(slot) {
            Some(reused) => *reused = id,
            None => self.cookies.issued.push(id),
        }
        self.cookies.next = slot + 1;
        Ok(Some([cookie_at(slot).into(), 0]))
    }

    pub(super) fn modify_qp(&mut self, device: usize, command: ModifyQp) -> Checked<Answer> {
        let (qpn, state) = (command.transition.qpn(), command.transition.state());
        let idle = matches!(self.devices[device].qps.get(qpn)?.state, State::Idle);
        match IwarpState::from_code(state) {
            Some(IwarpState::ReadyToSend) if idle => self.connect(QpId { device, qpn }, command)?,
            Some(IwarpState::Closing | IwarpState::Terminate | IwarpState::Error) => {
                self.devices[device].stop_qp(qpn);
            }
            // A QP that the adapter stopped by itself is no fault of the driver's.
            Some(IwarpState::ReadyToSend) if self.is_stopped(QpId { device, qpn }) => {
                return Ok(None);
            }
            _ => {
                return Err(breach!(
                    Command,
                    "QP {qpn} cannot go to state {state} from its own"
                ));
            }
        }
        Ok(Some([0; 2]))
    }

    fn is_stopped(&self, id: QpId) -> bool {
        self.qp(id)
            .is_some_and(|qp| matches!(qp.state, State::Stopped))
    }

    fn connect(&mut self, id: QpId, ours: ModifyQp) -> Checked {
        match is_compatible(id.qpn, &ours) {
            true => self.pair_by_number(id, &ours),
            false => self.pair_by_cookie(id, &ours)?,
        }
        self.devices[id.device].qps.get_mut(id.qpn)?.state = State::Connected(ours);
        self.schedule(id);
        Ok(())
    }

    fn pair_by_cookie(&mut self, id: QpId, ours: &ModifyQp) -> Checked {
        let qp = self.devices[id.device].qps.get(id.qpn)?;
        let (cookie, named) = (qp.cookie, ours.peer_cookie);
        let known = self.cookies.issued_to(named).is_some();
        require!(
            known,
            Connection,
            "no QP has had the cookie {named:#x}, and {ours:?} is not of compatibility mode"
        );
        for other in [Some(named), qp.suitor].into_iter().flatten() {
            let state = self
                .by_cookie(other)
                .and_then(|id| self.qp(id))
                .map(|qp| qp.state);
            if let Some(State::Connected(theirs)) = state {
                check_mirror((cookie, ours), (other, &theirs))?;
            }
        }
        let peer = self.by_cookie(named).and_then(|peer| self.qp_mut(peer));
        // A QP that is connected elsewhere keeps its own peer.
        let taken = |state| matches!(state, State::Connected(it) if it.peer_cookie != cookie);
        if let Some(peer) = peer.filter(|peer| !taken(peer.state)) {
            peer.suitor = Some(cookie);
        }
        Ok(())
    }
}

pub(super) fn is_same_tuple(ours: &ModifyQp, theirs: &ModifyQp) -> bool {
    let local = |end: &ModifyQp| (end.local_address, end.local_port.get());
    let remote = |end: &ModifyQp| (end.remote_address, end.remote_port.get());
    local(ours) == remote(theirs) && remote(ours) == local(theirs)
}

/// If two ends, each with its own cookie, are of one connection, they must agree on all of it.
fn check_mirror(
    (our_cookie, ours): (u32, &ModifyQp),
    (their_cookie, theirs): (u32, &ModifyQp),
) -> Checked {
    let same_tuple = is_same_tuple(ours, theirs);
    let same_cookies = ours.peer_cookie == their_cookie && theirs.peer_cookie == our_cookie;
    if !same_tuple && !same_cookies {
        return Ok(());
    }
    // A FIN that arrives before the hand-over takes up one sequence number.
    let follows =
        |from: &ModifyQp, to: &ModifyQp| to.receive_next.wrapping_sub(from.send_next) <= 1;
    let agreed = [
        ("addresses and ports", same_tuple),
        ("cookies", same_cookies),
        (
            "sequence numbers",
            follows(ours, theirs) && follows(theirs, ours),
        ),
    ];
    for (what, agree) in agreed {
        require!(
            agree,
            Connection,
            "the {what} of {ours:?} do not mirror the peer's {theirs:?}"
        );
    }
    Ok(())
}
