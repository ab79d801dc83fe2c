//! A network card on the lab's switch, for a TCP/IP stack in the runner.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use erdma::smoltcp::phy::{self, DeviceCapabilities, Medium};
use erdma::smoltcp::time::Instant;
use erdma::smoltcp::wire::ETHERNET_HEADER_LEN;

use super::switch::{BATCH_BYTES, LENGTH_BYTES, Packet, packet_of, read_packet, transmitter};

const USUAL_MTU: u16 = 1500;

pub(crate) struct Card {
    stream: Arc<UnixStream>,
    departures: SyncSender<Packet>,
    arrivals: Receiver<Packet>,
    pub(crate) mtu: u16,
    /// How many of a hundred frames for it are lost.
    pub(crate) loss_percent: Arc<AtomicU8>,
}

impl Card {
    /// `bell` is rung after each arrival.
    pub(super) fn plug_in(switch: &Path, bell: Option<SyncSender<()>>) -> io::Result<Self> {
        let stream = Arc::new(UnixStream::connect(switch)?);
        let mut reader = BufReader::with_capacity(BATCH_BYTES, stream.try_clone()?);
        let (sender, arrivals) = mpsc::channel();
        thread::spawn(move || {
            while read_packet(&mut reader).is_ok_and(|packet| sender.send(packet).is_ok()) {
                let _ = bell.as_ref().map(|bell| bell.try_send(()));
            }
        });
        Ok(Self {
            departures: transmitter(Arc::clone(&stream)),
            stream,
            arrivals,
            mtu: USUAL_MTU,
            loss_percent: Arc::default(),
        })
    }
}

/// Ends the thread that reads.
impl Drop for Card {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

pub(crate) struct Arrival(Packet);
pub(crate) struct Departure<'a>(&'a SyncSender<Packet>);

impl phy::Device for Card {
    type RxToken<'a> = Arrival;
    type TxToken<'a> = Departure<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arrival, Departure<'_>)> {
        let loss = self.loss_percent.load(Relaxed);
        let packet = (self.arrivals.try_iter()).find(|_| fastrand::u8(..100) >= loss)?;
        Some((Arrival(packet), Departure(&self.departures)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Departure<'_>> {
        Some(Departure(&self.departures))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = ETHERNET_HEADER_LEN + usize::from(self.mtu);
        capabilities
    }
}

impl phy::RxToken for Arrival {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0[LENGTH_BYTES..])
    }
}

impl phy::TxToken for Departure<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut frame = vec![0; length];
        let result = fill(&mut frame);
        // A link may lose a frame, and TCP sends it again.
        let _ = self.0.send(packet_of(&frame));
        result
    }
}
