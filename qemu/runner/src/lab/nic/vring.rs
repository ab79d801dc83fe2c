//! The device's side of a split virtqueue. The `virtio-queue` crate cannot return several buffers at
//! once, which a merged frame needs.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use anyhow::{Result, ensure};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const NEXT: u64 = 1;
const NO_INTERRUPT: u16 = 1;
const NO_NOTIFY: u16 = 1;
const FLAGS: u64 = 0;
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

#[derive(Default)]
pub(super) struct Vring {
    pub size: u16,
    /// The descriptor table, the available ring and the used ring.
    pub places: [u64; 3],
    /// The next request to take. Each is used as soon as it is taken.
    pub next: u16,
    pub is_enabled: bool,
    /// `Some` while it runs.
    pub kick: Option<Arc<File>>,
    pub call: Option<File>,
    has_news: bool,
}

/// A request's first descriptor, and the address and length of each of its pieces.
type Request = (u16, Vec<(GuestAddress, usize)>);

impl Vring {
    fn available(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.places[1] + offset)
    }

    fn used(&self, offset: u64) -> GuestAddress {
        GuestAddress(self.places[2] + offset)
    }

    pub fn is_open(&self) -> bool {
        self.is_enabled && self.kick.is_some()
    }

    pub fn start(&mut self, memory: &GuestMemoryMmap, kick: File, wants_kicks: bool) -> Result<()> {
        ensure!(self.size > 0, "a ring has no size");
        memory.store(
            if wants_kicks { 0 } else { NO_NOTIFY },
            self.used(FLAGS),
            Release,
        )?;
        // The guest may have added requests while it was stopped.
        (&kick).write_all(&1_u64.to_ne_bytes())?;
        self.kick = Some(kick.into());
        Ok(())
    }

    /// Gives the next request.
    pub fn stop(&mut self) -> u16 {
        self.kick = None;
        self.next
    }

    /// The request that is so many after the next, if there is one.
    fn peek(&self, memory: &GuestMemoryMmap, skipped: u16) -> Result<Option<Request>> {
        let end: u16 = memory.load(self.available(INDEX), Acquire)?;
        if end.wrapping_sub(self.next) <= skipped {
            return Ok(None);
        }
        let place = u64::from(self.next.wrapping_add(skipped) % self.size);
        let head: u16 = memory.read_obj(self.available(ENTRIES + 2 * place))?;
        let (mut index, mut pieces) = (head, Vec::new());
        loop {
            ensure!(
                index < self.size && pieces.len() < self.size.into(),
                "a chain leaves its ring"
            );
            let [address, rest]: [u64; 2] =
                memory.read_obj(GuestAddress(self.places[0] + 16 * u64::from(index)))?;
            pieces.push((GuestAddress(address), rest as u32 as usize));
            if rest >> 32 & NEXT == 0 {
                return Ok(Some((head, pieces)));
            }
            index = (rest >> 48) as u16;
        }
    }

    /// Gives the next requests back all at once, each with the bytes that were written to it.
    fn give_back(&mut self, memory: &GuestMemoryMmap, used: &[[u32; 2]]) -> Result<()> {
        for &entry in used {
            memory.write_obj(
                entry,
                self.used(ENTRIES + 8 * u64::from(self.next % self.size)),
            )?;
            self.next = self.next.wrapping_add(1);
        }
        self.has_news = true;
        Ok(memory.store(self.next, self.used(INDEX), Release)?)
    }

    /// The bytes of each request that waits, after a kick.
    pub fn take_all(&mut self, memory: &GuestMemoryMmap) -> Result<Vec<Vec<u8>>> {
        let mut all = Vec::new();
        let Some(kick) = &self.kick else {
            return Ok(all);
        };
        (&**kick).read_exact(&mut [0; 8])?;
        let mut used = Vec::new();
        while let Some((head, pieces)) = self.peek(memory, used.len() as u16)? {
            let mut bytes = Vec::new();
            for (address, length) in pieces {
                memory.write_all_volatile_to(address, &mut bytes, length)?;
            }
            all.push(bytes);
            used.push([head.into(), 0]);
        }
        self.give_back(memory, &used)?;
        self.interrupt(memory);
        Ok(all)
    }

    /// Writes `length` bytes to one request, or to as many as they need if it `merges` them. `make`
    /// gets that number, and gives the bytes. Returns false if there are too few requests.
    pub fn fill(
        &mut self,
        memory: &GuestMemoryMmap,
        length: usize,
        merges: bool,
        make: impl FnOnce(u16) -> Vec<u8>,
    ) -> Result<bool> {
        let (mut requests, mut room) = (Vec::<Request>::new(), 0);
        while room < length {
            ensure!(
                merges || requests.is_empty(),
                "a frame is longer than its buffer"
            );
            let Some(request) = self.peek(memory, requests.len() as u16)? else {
                return Ok(false);
            };
            room += request.1.iter().map(|it| it.1).sum::<usize>();
            requests.push(request);
        }
        let (bytes, mut used) = (make(requests.len() as u16), Vec::new());
        let mut rest = &bytes[..];
        for (head, pieces) in requests {
            let before = rest.len();
            for (address, room) in pieces {
                let (piece, after) = rest.split_at(room.min(rest.len()));
                memory.write_slice(piece, address)?;
                rest = after;
            }
            used.push([head.into(), (before - rest.len()) as u32]);
        }
        self.give_back(memory, &used).map(|()| true)
    }

    pub fn interrupt(&mut self, memory: &GuestMemoryMmap) {
        // The guest clears its flag and then looks at the index, so do the same in reverse.
        fence(SeqCst);
        let is_wanted = || {
            memory
                .load(self.available(FLAGS), Acquire)
                .is_ok_and(|it: u16| it & NO_INTERRUPT == 0)
        };
        if let Some(mut call) = self
            .call
            .as_ref()
            .filter(|_| self.has_news && self.is_open() && is_wanted())
        {
            // It fails only if QEMU has yet to read the last.
            let _ = call.write_all(&1_u64.to_ne_bytes());
        }
        self.has_news = false;
    }
}
