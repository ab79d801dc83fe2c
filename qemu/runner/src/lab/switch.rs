//! An Ethernet switch on a Unix socket.
//!
//! Each connection is a port. As with QEMU's `stream` back end, a frame is its
//! length, in four big-endian bytes, and then its bytes.

use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

pub(super) const LENGTH_BYTES: usize = 4;
const LONGEST_FRAME: usize = 68 << 10;
/// Frames move so many bytes at a time. With a system call for each, the switch would set the pace.
pub(super) const BATCH_BYTES: usize = 64 << 10;
/// Frames that may wait for a slow port. Later ones are dropped, so that it stalls no other.
const QUEUE_FRAMES: usize = 1024;

/// A frame with its length in front.
pub(super) type Packet = Arc<[u8]>;
type PortId = usize;

#[derive(Default)]
struct Switch {
    ports: HashMap<PortId, SyncSender<Packet>>,
    stations: HashMap<[u8; 6], PortId>,
}

/// Serves `socket` for as long as the runner lives.
pub(super) fn start(socket: &Path) -> io::Result<()> {
    let listener = UnixListener::bind(socket)?;
    let switch = Arc::new(Mutex::new(Switch::default()));
    thread::spawn(move || {
        for (id, stream) in listener.incoming().flatten().enumerate() {
            let (switch, stream) = (Arc::clone(&switch), Arc::new(stream));
            lock(&switch)
                .ports
                .insert(id, transmitter(Arc::clone(&stream)));
            thread::spawn(move || receive(&switch, id, &stream));
        }
    });
    Ok(())
}

/// Gives the queue of a thread that writes to `stream`.
pub(super) fn transmitter(stream: Arc<UnixStream>) -> SyncSender<Packet> {
    let (sender, queue) = mpsc::sync_channel::<Packet>(QUEUE_FRAMES);
    thread::spawn(move || {
        let mut writer = BufWriter::with_capacity(BATCH_BYTES, &*stream);
        queue.iter().try_for_each(|first| {
            let mut waiting = [first].into_iter().chain(queue.try_iter());
            waiting.try_for_each(|packet| writer.write_all(&packet))?;
            writer.flush()
        })
    });
    sender
}

fn receive(switch: &Mutex<Switch>, id: PortId, stream: &UnixStream) {
    let mut reader = BufReader::with_capacity(BATCH_BYTES, stream);
    while let Ok(packet) = read_packet(&mut reader) {
        lock(switch).forward(id, &packet);
    }
    let mut switch = lock(switch);
    switch.ports.remove(&id);
    switch.stations.retain(|_, port| *port != id);
}

pub(super) fn packet_of(frame: &[u8]) -> Packet {
    [&(frame.len() as u32).to_be_bytes(), frame].concat().into()
}

pub(super) fn read_packet(reader: &mut impl Read) -> io::Result<Packet> {
    let mut prefix = [0; LENGTH_BYTES];
    reader.read_exact(&mut prefix)?;
    let length = u32::from_be_bytes(prefix) as usize;
    if length > LONGEST_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut packet = prefix.to_vec();
    packet.resize(LENGTH_BYTES + length, 0);
    reader.read_exact(&mut packet[LENGTH_BYTES..])?;
    Ok(packet.into())
}

fn lock(switch: &Mutex<Switch>) -> MutexGuard<'_, Switch> {
    switch.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Switch {
    fn forward(&mut self, from: PortId, packet: &Packet) {
        let [destination, source, ..] = packet[LENGTH_BYTES..].as_chunks::<6>().0 else {
            return;
        };
        let is_group_address = source[0] & 1 != 0;
        if !is_group_address {
            self.stations.insert(*source, from);
        }
        let known = self.stations.get(destination);
        for (id, port) in &self.ports {
            if *id != from && known.is_none_or(|known| known == id) {
                let _ = port.try_send(Arc::clone(packet));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const ALL: u8 = 0xff;

    fn packet(to: u8, from: u8) -> Vec<u8> {
        [&[0, 0, 0, 12][..], &[to; 6], &[from; 6]].concat()
    }

    fn expect(port: &mut UnixStream, to: u8, from: u8) {
        port.set_read_timeout(Some(Duration::from_secs(30)))
            .unwrap();
        assert_eq!(*read_packet(port).unwrap(), *packet(to, from));
    }

    #[test]
    fn floods_then_learns_and_follows_a_station_that_returns() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("switch");
        start(&socket).unwrap();
        let connect = || UnixStream::connect(&socket).unwrap();
        let (mut two, mut four, mut six) = (connect(), connect(), connect());

        six.write_all(&packet(ALL, 6)).unwrap();
        expect(&mut two, ALL, 6);
        expect(&mut four, ALL, 6);
        two.write_all(&packet(6, 2)).unwrap();
        expect(&mut six, 6, 2);

        drop(six);
        let mut six = connect();
        six.write_all(&packet(ALL, 6)).unwrap();
        // The frame from two to six never came here.
        expect(&mut four, ALL, 6);
        four.write_all(&packet(6, 4)).unwrap();
        expect(&mut six, 6, 4);
    }
}
