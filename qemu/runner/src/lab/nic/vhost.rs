//! The device's side of vhost-user, as QEMU's `docs/interop/vhost-user.rst` describes it.
//!
//! The `vhost` crates hang up on QEMU's card, which enables rings before it sets features.

use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};
use zerocopy::{FromBytes, IntoBytes};

use super::offload::{self, Header};
use super::vring::Vring;

/// Like Alibaba's card, this one insists on mergeable buffers: a legacy driver that declines them
/// expects a shorter header, and understands no frame.
const HEADER_SIZE: usize = size_of::<Header>();

const MRG_RXBUF: u64 = 1 << 15;
const MQ: u64 = 1 << 22;
const ANY_LAYOUT: u64 = 1 << 27;
const PROTOCOL_FEATURES: u64 = 1 << 30;
const VERSION_1: u64 = 1 << 32;
const FEATURES: u64 =
    offload::FEATURES | MRG_RXBUF | MQ | ANY_LAYOUT | PROTOCOL_FEATURES | VERSION_1;
const PROTOCOL_MQ: u64 = 1;

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const RESET_OWNER: u32 = 4;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_BASE: u32 = 10;
const GET_VRING_BASE: u32 = 11;
const SET_VRING_KICK: u32 = 12;
const SET_VRING_CALL: u32 = 13;
const SET_VRING_ERR: u32 = 14;
const GET_PROTOCOL_FEATURES: u32 = 15;
const SET_PROTOCOL_FEATURES: u32 = 16;
const GET_QUEUE_NUM: u32 = 17;
const SET_VRING_ENABLE: u32 = 18;
/// The protocol's version, and the flag of a reply.
const REPLY: u32 = 1 | 1 << 2;
const MOST_FILES: usize = 8;

pub(super) struct Device {
    pub features: u64,
    memory: GuestMemoryMmap,
    /// Each region's address in the guest, its size, and its address in QEMU.
    regions: Vec<[u64; 3]>,
    /// Each pair's receive ring, and then its transmit ring.
    rings: Vec<Vring>,
}

impl Device {
    pub fn new(pairs: usize) -> Self {
        Self {
            features: 0,
            memory: GuestMemoryMmap::new(),
            regions: Vec::new(),
            rings: (0..2 * pairs).map(|_| Vring::default()).collect(),
        }
    }

    /// Reads QEMU's next message, and answers it.
    pub fn answer(&mut self, mut qemu: &UnixStream) -> Result<()> {
        let (request, words, files) = read_message(qemu)?;
        let first = words.first().copied().unwrap_or_default();
        let (index, number) = (first as u8 as usize, (first >> 32) as u16);
        let reply = match request {
            GET_FEATURES => FEATURES,
            GET_PROTOCOL_FEATURES => PROTOCOL_MQ,
            GET_QUEUE_NUM => self.rings.len() as u64 / 2,
            GET_VRING_BASE => index as u64 | u64::from(self.ring(index)?.stop()) << 32,
            _ => return self.set(request, (index, number), &words, files),
        };
        Ok(qemu.write_all(&[[request, REPLY, 8].as_bytes(), reply.as_bytes()].concat())?)
    }

    fn set(
        &mut self,
        request: u32,
        (index, number): (usize, u16),
        words: &[u64],
        mut files: Vec<File>,
    ) -> Result<()> {
        match (request, words) {
            (SET_OWNER | RESET_OWNER | SET_PROTOCOL_FEATURES | SET_VRING_ERR, _) => {}
            (SET_FEATURES, &[features]) => self.features = features,
            (SET_MEM_TABLE, [_, regions @ ..]) => self.map(regions.as_chunks().0, files)?,
            (SET_VRING_NUM, _) => self.ring(index)?.size = number,
            (SET_VRING_BASE, _) => self.ring(index)?.next = number,
            (SET_VRING_ENABLE, _) => self.ring(index)?.is_enabled = number != 0,
            (SET_VRING_ADDR, &[_, table, used, available, ..]) => {
                let [table, used, available] = [table, used, available].map(|it| self.in_guest(it));
                self.ring(index)?.places = [table?, available?, used?];
            }
            (SET_VRING_CALL, _) => self.ring(index)?.call = files.pop(),
            (SET_VRING_KICK, _) => {
                let (kick, memory) = (
                    files.pop().context("a ring has no kick")?,
                    self.memory.clone(),
                );
                self.ring(index)?.start(&memory, kick, index % 2 == 1)?;
            }
            _ => bail!("QEMU sent the vhost-user request {request}"),
        }
        Ok(())
    }

    fn ring(&mut self, index: usize) -> Result<&mut Vring> {
        self.rings
            .get_mut(index)
            .context("QEMU named a ring that the card lacks")
    }

    fn map(&mut self, regions: &[[u64; 4]], files: Vec<File>) -> Result<()> {
        let mut ranges = Vec::from_iter(regions.iter().zip(files).map(
            |(&[guest, size, _, offset], file)| {
                (
                    GuestAddress(guest),
                    size as usize,
                    Some(FileOffset::new(file, offset)),
                )
            },
        ));
        ranges.sort_by_key(|it| it.0);
        self.regions = regions.iter().map(|it| [it[0], it[1], it[2]]).collect();
        self.memory = GuestMemoryMmap::from_ranges_with_files(ranges)?;
        Ok(())
    }

    fn in_guest(&self, address: u64) -> Result<u64> {
        let found = self.regions.iter().find_map(|&[guest, size, own]| {
            Some(guest + address.checked_sub(own).filter(|&it| it < size)?)
        });
        found.context("a ring is outside the guest's memory")
    }

    /// Each pair that can send, with the file that tells when it has.
    pub fn transmit_kicks(&self) -> Vec<(usize, Arc<File>)> {
        let rings = self.rings.iter().skip(1).step_by(2).enumerate();
        rings
            .filter_map(|(pair, it)| Some((pair, it.kick.clone()?)))
            .collect()
    }

    pub fn take_sent(&mut self, pair: usize) -> Result<Vec<(Header, Vec<u8>)>> {
        let requests = self.rings[2 * pair + 1].take_all(&self.memory)?;
        let split = |mut request: Vec<u8>| {
            let mut header = Header::default();
            let given = request
                .get(..HEADER_SIZE)
                .context("a frame has no header")?;
            header.as_mut_bytes().copy_from_slice(given);
            request.drain(..HEADER_SIZE);
            Ok((header, request))
        };
        requests.into_iter().map(split).collect()
    }

    /// Puts a frame on `pair`, or on another if that is off. Returns false if it must wait for buffers.
    pub fn deliver(&mut self, pair: usize, header: Header, frame: &[u8]) -> Result<bool> {
        let merges = self.features & MRG_RXBUF != 0;
        let mut open = Vec::from_iter(self.rings.iter_mut().step_by(2).filter(|it| it.is_open()));
        let Some(pair) = pair.checked_rem(open.len()) else {
            return Ok(true);
        };
        open[pair].fill(&self.memory, HEADER_SIZE + frame.len(), merges, |buffers| {
            [Header { buffers, ..header }.as_bytes(), frame].concat()
        })
    }

    /// Tells the guest of the frames since the last call, if it wants that.
    pub fn interrupt(&mut self) {
        (self.rings.iter_mut()).for_each(|it| it.interrupt(&self.memory));
    }
}

/// The request, its payload, and the files that came with it.
fn read_message(mut qemu: &UnixStream) -> io::Result<(u32, Vec<u64>, Vec<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let (mut ancillary, mut header) = (RecvAncillaryBuffer::new(&mut space), [0; 12]);
    let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
    let read = recvmsg(
        qemu,
        &mut [IoSliceMut::new(&mut header)],
        &mut ancillary,
        flags,
    )?
    .bytes;
    qemu.read_exact(&mut header[read..])?;
    let mut files = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(sent) = message {
            files.extend(sent.map(File::from));
        }
    }
    let [request, _, size] = <[u32; 3]>::read_from_bytes(&header).unwrap_or_default();
    let mut words = vec![0_u64; size.div_ceil(8) as usize];
    qemu.read_exact(&mut words.as_mut_bytes()[..size as usize])?;
    Ok((request, words, files))
}
