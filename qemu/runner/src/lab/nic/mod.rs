//! What stands behind an appliance's virtio card: several queue pairs, and offloads.
//!
//! QEMU's own back end for a socket has neither, so the runner serves the card's rings itself, over
//! vhost-user. On the switch, frames are as on any wire.

mod offload;
mod vhost;
mod vring;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};

use self::offload::{Flow, Header};
use self::vhost::Device;
use super::switch::{BATCH_BYTES, LENGTH_BYTES, Packet, packet_of, read_packet, transmitter};
use crate::note;

/// How long a frame waits for buffers, and how often it looks for them.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_micros(50);
const MOST_FLOWS: usize = 1 << 16;

struct Nic {
    device: Mutex<Device>,
    /// The queue pair on which each connection last sent.
    flows: Mutex<HashMap<Flow, usize>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Serves the one QEMU that connects to `socket`, for as long as that lives.
pub(super) fn start(socket: &Path, switch: &Path, pairs: usize) -> io::Result<()> {
    // After a power cut, the last one's is still there.
    let _ = fs::remove_file(socket);
    let (listener, wire) = (
        UnixListener::bind(socket)?,
        Arc::new(UnixStream::connect(switch)?),
    );
    let nic = Arc::new(Nic {
        device: Mutex::new(Device::new(pairs)),
        flows: Mutex::default(),
    });
    let (receiving, from_wire) = (Arc::clone(&nic), Arc::clone(&wire));
    thread::spawn(move || receiving.receive(&from_wire));
    thread::spawn(move || {
        let served = listener.accept().map_err(Into::into);
        let served = served.and_then(|(qemu, _)| nic.serve(&qemu, &transmitter(Arc::clone(&wire))));
        // A failure of the socket means that QEMU has gone.
        if let Some(error) = served.err().filter(|it| !it.is::<io::Error>()) {
            note(format_args!("a network card has stopped: {error:#}"));
        }
        let _ = wire.shutdown(Shutdown::Both);
    });
    Ok(())
}

impl Nic {
    /// Answers QEMU, and sends what the guest gives.
    fn serve(&self, qemu: &UnixStream, wire: &SyncSender<Packet>) -> Result<()> {
        loop {
            let kicks = lock(&self.device).transmit_kicks();
            let mut awaited = vec![PollFd::new(qemu, PollFlags::IN)];
            awaited.extend(kicks.iter().map(|it| PollFd::new(&it.1, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut awaited, None))?;
            if !awaited[0].revents().is_empty() {
                lock(&self.device).answer(qemu)?;
                continue;
            }
            for ((pair, _), _) in
                (kicks.iter().zip(&awaited[1..])).filter(|it| !it.1.revents().is_empty())
            {
                let requests = lock(&self.device).take_sent(*pair)?;
                for (header, frame) in requests {
                    self.learn(&frame, *pair);
                    for frame in offload::to_wire(header, frame)? {
                        let _ = wire.send(packet_of(&frame));
                    }
                }
            }
        }
    }

    fn learn(&self, frame: &[u8], pair: usize) {
        let mut flows = lock(&self.flows);
        if flows.len() == MOST_FLOWS {
            flows.clear();
        }
        flows.extend(Flow::of(frame).map(|it| (it.reversed(), pair)));
    }

    /// Gives the guest what comes from the switch, joining the segments that come together.
    fn receive(&self, wire: &UnixStream) -> io::Result<()> {
        let (mut reader, hasher) = (
            BufReader::with_capacity(BATCH_BYTES, wire),
            RandomState::new(),
        );
        loop {
            let mut batch = vec![read_packet(&mut reader)?];
            while !reader.buffer().is_empty() && batch.len() < BATCH_BYTES / 1024 {
                batch.push(read_packet(&mut reader)?);
            }
            let features = lock(&self.device).features;
            let frames = batch.iter().map(|it| &it[LENGTH_BYTES..]);
            for (header, frame) in offload::from_wire(frames, features) {
                // As Linux's tap does: a connection is hashed until it has sent.
                let pair = Flow::of(&frame).map_or(0, |flow| {
                    let learnt = lock(&self.flows).get(&flow).copied();
                    learnt.unwrap_or_else(|| hasher.hash_one(flow) as usize)
                });
                self.deliver(pair, header, &frame);
            }
            lock(&self.device).interrupt();
        }
    }

    fn deliver(&self, pair: usize, header: Header, frame: &[u8]) {
        let start = Instant::now();
        loop {
            let mut device = lock(&self.device);
            // A guest that is being reset may leave its rings in any state.
            if device.deliver(pair, header, frame).unwrap_or(true) || start.elapsed() > PATIENCE {
                return;
            }
            device.interrupt();
            drop(device);
            thread::sleep(RETRY);
        }
    }
}
