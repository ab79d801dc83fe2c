//! Joins the management server to the control loop.

use core::marker::PhantomData;
use core::time::Duration;

use erdma::Machine;

use super::network::Network;
use super::{Card, Control};
use crate::config::Config;
use crate::drive::DriveQueue;

pub(super) struct Management<Q>(PhantomData<Q>);

impl<Q: DriveQueue> Management<Q> {
    /// `None` if the configuration asks for none.
    pub fn new(_config: &Config, _network: &mut Network<impl Card>) -> Option<Self> {
        None
    }
}

impl<M: Machine, C: Card, Q: DriveQueue> Control<M, C, Q> {
    /// Takes one bounded turn. `polled` says whether the TCP/IP stack has just run.
    pub(super) fn serve_management(&mut self, _now: Duration, _polled: bool) -> bool {
        false
    }
}
