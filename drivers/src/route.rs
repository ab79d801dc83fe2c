//! How a core reaches a drive: by a queue of its own, or through a core that has one.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};

use crate::{DriveError, DriveQueue, QueueFull, Request};
use dma::{PAGE_SIZE, Page, Span};

/// The most pages in one request.
const MAX_REQUEST_PAGES: usize = nvmf::MAX_TRANSFER as usize / PAGE_SIZE + 1;
/// The most requests that one core has forwarded to one drive.
const FORWARDED_REQUESTS: usize = 64;
/// Callers' tags stay below this bit. Above it, an owner notes which guest a request is for.
const GUEST_SHIFT: u32 = 32;

type Outcome = Result<(), DriveError>;
/// The tag of a request, and how it ended.
type Finished = (u32, Outcome);

/// A request whose page list follows in a ring of its own.
struct Forwarded {
    request: Request,
    pages: usize,
    offset: usize,
    len: usize,
}

pub(crate) enum Route<Q> {
    Own(Owner<Q>),
    Forward(Forwarder),
}

pub(crate) struct Owner<Q> {
    queue: Q,
    guests: Vec<Guest>,
    /// Room on the queue goes round: to each guest, then to the owner. This many guests have had
    /// their turn in this round.
    guests_served: usize,
    /// The owner found the queue full, and tries again after the next poll.
    owner_waits: bool,
}

/// The owner's end of the rings to a core without a queue.
struct Guest {
    requests: Consumer<Forwarded>,
    pages: Consumer<Page>,
    finished: Producer<Finished>,
    /// The pages of the oldest request, once they have been taken from the ring.
    next_pages: Vec<Page>,
}

pub(crate) struct Forwarder {
    requests: Producer<Forwarded>,
    pages: Producer<Page>,
    finished: Consumer<Finished>,
    outstanding: usize,
}

impl<Q: DriveQueue> Route<Q> {
    /// As [`Channel::share`](crate::Channel::share).
    pub fn share(queues: Vec<Q>, cores: usize, first_owner: usize) -> Vec<Self> {
        let own = |queue| Owner {
            queue,
            guests: Vec::new(),
            guests_served: 0,
            owner_waits: false,
        };
        let mut owners: Vec<_> = queues.into_iter().take(cores).map(own).collect();
        let count = owners.len();
        let forwarders: Vec<_> = (count..cores)
            .map(|core| owners[core % count].invite())
            .collect();
        let mut routes: Vec<_> = owners.into_iter().map(Self::Own).collect();
        routes.extend(forwarders.into_iter().map(Self::Forward));
        routes.rotate_right(first_owner % cores);
        routes
    }

    /// # Safety
    ///
    /// As for [`DriveQueue::submit`].
    #[inline(always)]
    pub unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        match self {
            // SAFETY: the caller's promise.
            Self::Own(owner) => unsafe { owner.submit(request, data) },
            Self::Forward(forwarder) => {
                core::hint::cold_path();
                forwarder.submit(request, data)
            }
        }
    }

    /// Reports this core's finished requests. Returns whether anything was done for a guest.
    #[inline]
    pub fn poll(&mut self, now: Duration, mut finished: impl FnMut(u32, Outcome)) -> bool {
        match self {
            Self::Own(owner) => owner.poll(now, finished),
            Self::Forward(forwarder) => {
                while let Ok((tag, result)) = forwarder.finished.pop() {
                    forwarder.outstanding -= 1;
                    finished(tag, result);
                }
                false
            }
        }
    }
}

impl<Q: DriveQueue> Owner<Q> {
    fn invite(&mut self) -> Forwarder {
        let (send_requests, requests) = RingBuffer::new(FORWARDED_REQUESTS);
        let (send_pages, pages) = RingBuffer::new(2 * MAX_REQUEST_PAGES);
        let (finished, receive_finished) = RingBuffer::new(FORWARDED_REQUESTS);
        let next_pages = Vec::with_capacity(MAX_REQUEST_PAGES);
        self.guests.push(Guest {
            requests,
            pages,
            finished,
            next_pages,
        });
        Forwarder {
            requests: send_requests,
            pages: send_pages,
            finished: receive_finished,
            outstanding: 0,
        }
    }

    /// # Safety
    ///
    /// As for [`DriveQueue::submit`].
    #[inline(always)]
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        self.owner_waits = true;
        self.finish_round()?;
        // SAFETY: the caller's promise.
        unsafe { self.queue.submit(request, data) }?;
        (self.owner_waits, self.guests_served) = (false, 0);
        Ok(())
    }

    #[inline]
    fn poll(&mut self, now: Duration, mut finished: impl FnMut(u32, Outcome)) -> bool {
        let mut served = !core::mem::take(&mut self.owner_waits) && self.admit_guests();
        self.queue.poll(
            now,
            #[inline(always)]
            |tag, result| match (tag >> GUEST_SHIFT).checked_sub(1) {
                None => finished(tag as u32, result),
                Some(guest) => {
                    served = true;
                    let pushed = self.guests[guest as usize]
                        .finished
                        .push((tag as u32, result));
                    debug_assert!(pushed.is_ok(), "a guest has room for all that it forwarded");
                }
            },
        );
        served
    }

    /// Goes round without the owner, until the guests have no request or the queue is full.
    #[inline]
    fn admit_guests(&mut self) -> bool {
        let mut admitted = false;
        while self.guests.iter().any(|guest| !guest.requests.is_empty())
            && self.finish_round().is_ok()
        {
            self.guests_served = 0;
            admitted = true;
        }
        admitted
    }

    /// Takes one request from each guest that has not had its turn.
    #[inline(always)]
    fn finish_round(&mut self) -> Result<(), QueueFull> {
        while let Some(guest) = self.guests.get_mut(self.guests_served) {
            guest.submit_next(&mut self.queue, self.guests_served as u64 + 1)?;
            self.guests_served += 1;
        }
        Ok(())
    }
}

impl Guest {
    /// Submits the oldest request, if there is one.
    #[inline(never)]
    fn submit_next(&mut self, queue: &mut impl DriveQueue, number: u64) -> Result<(), QueueFull> {
        let Ok(&Forwarded {
            request,
            pages,
            offset,
            len,
        }) = self.requests.peek()
        else {
            return Ok(());
        };
        let missing = pages - self.next_pages.len();
        self.next_pages
            .extend((0..missing).map_while(|_| self.pages.pop().ok()));
        let request = Request {
            tag: request.tag | number << GUEST_SHIFT,
            ..request
        };
        // SAFETY: the forwarding core promised these pages until it hears that the request has
        // finished, and it hears that only from the queue's `poll`.
        unsafe { queue.submit(&request, Span::new(&self.next_pages).slice(offset, len)) }?;
        self.next_pages.clear();
        self.requests.pop().ok();
        Ok(())
    }
}

impl Forwarder {
    #[inline(always)]
    fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull> {
        if self.outstanding == FORWARDED_REQUESTS {
            return Err(QueueFull);
        }
        let pages = data.pages().len();
        let room = self
            .pages
            .write_chunk_uninit(pages)
            .map_err(|_| QueueFull)?;
        room.fill_from_iter(data.pages().iter().copied());
        let forwarded = Forwarded {
            request: *request,
            pages,
            offset: data.offset(),
            len: data.len(),
        };
        let pushed = self.requests.push(forwarded);
        debug_assert!(pushed.is_ok(), "the ring holds every outstanding request");
        self.outstanding += 1;
        Ok(())
    }
}
