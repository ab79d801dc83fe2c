//! An Ethernet switch in memory, for the TCP that sets connections up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetFrame;

use crate::lock;

/// A 1,500-byte packet and its Ethernet header.
const MAX_FRAME: usize = 1514;
/// A port that nobody reads drops frames beyond this many.
const BACKLOG: usize = 8192;

struct Inbox {
    mac: [u8; 6],
    link_up: AtomicBool,
    frames: Mutex<VecDeque<Vec<u8>>>,
}

#[derive(Clone, Default)]
pub(crate) struct Switch {
    ports: Arc<Mutex<Vec<Weak<Inbox>>>>,
}

impl Switch {
    pub fn port(&self, mac: [u8; 6]) -> Port {
        let inbox = Arc::new(Inbox {
            mac,
            link_up: AtomicBool::new(true),
            frames: Mutex::default(),
        });
        let mut ports = lock(&self.ports);
        ports.retain(|port| port.strong_count() > 0);
        ports.push(Arc::downgrade(&inbox));
        Port {
            switch: self.clone(),
            inbox,
        }
    }
}

/// A network card on the fabric's switch. Clones are the same card; the last one unplugs it.
#[derive(Clone)]
pub struct Port {
    switch: Switch,
    inbox: Arc<Inbox>,
}

impl Port {
    /// The card's address.
    pub fn mac(&self) -> [u8; 6] {
        self.inbox.mac
    }

    /// Whether a frame is waiting to be received.
    pub fn has_frame(&self) -> bool {
        !lock(&self.inbox.frames).is_empty()
    }

    /// Plugs the cable in or pulls it. While it is out, frames vanish in both directions.
    pub fn set_link(&self, up: bool) {
        self.inbox.link_up.store(up, Ordering::Relaxed);
    }

    fn send(&self, frame: &[u8]) {
        let Ok(header) = EthernetFrame::new_checked(frame) else {
            return;
        };
        let to = header.dst_addr();
        for port in lock(&self.switch.ports).iter().filter_map(Weak::upgrade) {
            let addressed = to.is_multicast() || to.0 == port.mac;
            let linked = [&port, &self.inbox]
                .iter()
                .all(|end| end.link_up.load(Ordering::Relaxed));
            if addressed && linked && !Arc::ptr_eq(&port, &self.inbox) {
                let mut frames = lock(&port.frames);
                if frames.len() < BACKLOG {
                    frames.push_back(frame.to_vec());
                }
            }
        }
    }
}

/// A frame that has arrived at a [`Port`].
pub struct Received(Vec<u8>);

/// Leave to send one frame from a [`Port`].
pub struct Sender<'a>(&'a Port);

impl phy::Device for Port {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Received, Sender<'_>)> {
        let frame = lock(&self.inbox.frames).pop_front()?;
        Some((Received(frame), Sender(self)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sender<'_>> {
        Some(Sender(self))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = MAX_FRAME;
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut frame = vec![0; len];
        let result = fill(&mut frame);
        self.0.send(&frame);
        result
    }
}
