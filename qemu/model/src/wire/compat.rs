//! Pairs QPs in the compatibility mode of Alibaba's driver, where a QP names its peer by number.
//!
//! Numbers are unique only on one function, so the ends find each other by their addresses and
//! ports. Either may come first.

use erdma::abi::command::ModifyQp;

use super::connect::{Peer, is_same_tuple};
use super::{QpId, Wire};
use crate::device::State;

const FIRST_RESERVED_PORT: u32 = 0x7790;
const QPN_BITS: u32 = 20;

/// Whether the ports and sequence numbers are those that the two QPs' numbers call for.
pub(super) fn is_compatible(qpn: u32, end: &ModifyQp) -> bool {
    let ports = [end.local_port.get(), end.remote_port.get()];
    let sequences = ports.map(|port| u32::from(port.swap_bytes()) << 2);
    if [end.send_next, end.receive_next] != sequences || end.peer_cookie >> QPN_BITS != 0 {
        return false;
    }
    let [local, remote] = [end.local_address, end.remote_address].map(u32::from_le_bytes);
    let [local_port, remote_port] = ports.map(u32::from);
    let (owner, its_port, other_port) =
        match local > remote || local == remote && qpn < end.peer_cookie {
            true => (qpn, local_port, remote_port),
            false => (end.peer_cookie, remote_port, local_port),
        };
    its_port == owner & 0xffff && other_port == FIRST_RESERVED_PORT + (owner >> 16)
}

impl Wire {
    /// The QP with this number on each function.
    fn namesakes(&self, qpn: u32) -> impl Iterator<Item = QpId> + use<> {
        (0..self.devices.len()).map(move |device| QpId { device, qpn })
    }

    /// Joins a QP that connects to the other end, if that waits for it.
    pub(super) fn pair_by_number(&mut self, id: QpId, ours: &ModifyQp) {
        let waits = |&other: &QpId| {
            self.qp(other).is_some_and(|qp| {
                matches!(&qp.state, State::Connected(theirs) if qp.suitor.is_none()
                    && theirs.peer_cookie == id.qpn
                    && is_same_tuple(ours, theirs))
            })
        };
        let other = self.namesakes(ours.peer_cookie).find(waits);
        for (end, peer) in [(Some(id), other), (other, Some(id))] {
            let cookie = peer.and_then(|peer| self.qp(peer)).map(|qp| qp.cookie);
            if let Some(qp) = end.and_then(|end| self.qp_mut(end)) {
                qp.suitor = cookie;
            }
        }
    }

    pub(super) fn peer_by_number(&self, us: QpId, ours: &ModifyQp) -> Peer {
        let Some(cookie) = self.qp(us).and_then(|qp| qp.suitor) else {
            let is_idle = |id| {
                self.qp(id)
                    .is_some_and(|qp| matches!(qp.state, State::Idle))
            };
            return match self.namesakes(ours.peer_cookie).any(is_idle) {
                true => Peer::NotYet,
                false => Peer::Gone,
            };
        };
        let found = self.by_cookie(cookie);
        match found.and_then(|id| Some((id, self.qp(id)?))) {
            Some((id, peer)) if matches!(peer.state, State::Connected(_)) => {
                Peer::Ready { id, pd: peer.pd }
            }
            _ => Peer::Gone,
        }
    }
}
