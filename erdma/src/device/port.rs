//! The adapter's one port. It has no link of its own: that is its partner network card's.

use super::{Device, Event, Mode};
use crate::Machine;

/// The state of the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Whether the link is up and the adapter has not failed.
    pub is_active: bool,
    /// The last MTU that the adapter accepted, in bytes of IP packet.
    pub mtu: Option<u32>,
    /// Its address, which the partner card has too.
    pub mac: [u8; 6],
    /// Its protocol.
    pub mode: Mode,
}

impl<M: Machine> Device<M> {
    /// The state of the port. That takes no command.
    pub fn port(&self) -> Port {
        Port {
            is_active: self.link_is_up && !self.is_unresponsive(),
            mtu: self.mtu(),
            mac: self.info.mac,
            mode: self.info.mode,
        }
    }

    /// Tells the driver whether the partner card's link is up, as it is taken to be at first.
    ///
    /// Call it as often as you look at the card. Each change is an [`Event::LinkUp`] or an
    /// [`Event::LinkDown`]. QPs are left alone, since they may outlast a short outage.
    pub fn set_link(&mut self, is_up: bool) {
        if core::mem::replace(&mut self.link_is_up, is_up) != is_up {
            (self.event_log).announce(if is_up {
                Event::LinkUp
            } else {
                Event::LinkDown
            });
        }
    }
}
