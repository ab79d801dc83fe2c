//! A TCP socket with its buffers in frames, which unlike the heap's go back when it ends.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::time::Duration;

use dma::{Frames, PAGE_SIZE, Platform};
use smoltcp::iface::{Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy;
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer};
use smoltcp::time::Instant;

/// A window of 64 KiB held large writes back. smoltcp scales the window that it gave in the
/// handshake, and panics if the buffer is less than that, so this is the largest for its scale.
const MAX_RECEIVE_BYTES: usize = 2 * u16::MAX as usize;
/// A host may ask for no keep-alive timer. Once it has died, a write that waits for its data would
/// hold its buffers for good.
const PROBE_EVERY: Duration = Duration::from_secs(5);
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
const ACK_DELAY: Duration = Duration::from_millis(10);
/// smoltcp resends a lost last segment after a second at the earliest, and has no setting for that.
/// Its clock runs this much faster than ours, which makes that 50 ms. Any less would be under the
/// 40 ms for which Linux may delay an acknowledgement.
const CLOCK_RATE: u32 = 20;

fn span(time: Duration) -> smoltcp::time::Duration {
    (time * CLOCK_RATE).into()
}

#[inline]
fn instant(now: Duration) -> Instant {
    Instant::from_micros(now.as_micros() as i64 * i64::from(CLOCK_RATE))
}

/// The socket is alone in its set, so that smoltcp's work for it does not grow with the others.
pub(super) struct LoneSocket<P: Platform> {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    platform: P,
    frames: Frames,
    /// How many bytes of them the socket has. The rest are spare.
    socket_bytes: usize,
}

impl<P: Platform> LoneSocket<P> {
    /// A closed socket, whose two buffers share `count` frames. It comes with `spare` more.
    pub fn new(platform: &P, count: usize, spare: usize) -> Option<Self> {
        let frames = platform.allocate(count + spare)?;
        // SAFETY: the frames are ours alone. No method lets the socket outlive them.
        let bytes =
            unsafe { core::slice::from_raw_parts_mut(frames.cpu.as_ptr(), count * PAGE_SIZE) };
        let (receive, send) = bytes.split_at_mut(MAX_RECEIVE_BYTES.min(count * PAGE_SIZE / 2));
        let mut socket = Socket::new(SocketBuffer::new(receive), SocketBuffer::new(send));
        socket.set_nagle_enabled(false);
        socket.set_keep_alive(Some(span(PROBE_EVERY)));
        socket.set_timeout(Some(span(GIVE_UP_AFTER)));
        socket.set_ack_delay(Some(span(ACK_DELAY)));
        socket.set_congestion_control(CongestionControl::Reno);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        Some(Self {
            handle: sockets.add(socket),
            sockets,
            platform: platform.clone(),
            frames,
            socket_bytes: count * PAGE_SIZE,
        })
    }

    pub fn frame_count(&self) -> usize {
        self.frames.count
    }

    pub fn with<T>(&mut self, action: impl FnOnce(&mut Socket<'_>) -> T) -> T {
        action(self.sockets.get_mut(self.handle))
    }

    /// The same, with the spare frames.
    pub fn with_spare<T>(&mut self, action: impl FnOnce(&mut Socket<'_>, &mut [u8]) -> T) -> T {
        let length = self.frames.count * PAGE_SIZE - self.socket_bytes;
        // SAFETY: these bytes of our frames lie past the socket's, and only this method lends them.
        let spare = unsafe {
            core::slice::from_raw_parts_mut(self.frames.cpu.as_ptr().add(self.socket_bytes), length)
        };
        action(self.sockets.get_mut(self.handle), spare)
    }

    /// Takes the one packet that `card` holds.
    pub fn take_packet(
        &mut self,
        now: Duration,
        stack: &mut Interface,
        card: &mut impl phy::Device,
    ) {
        stack.poll_ingress_single(instant(now), card, &mut self.sockets);
    }

    /// Returns whether it had a packet to send, and could.
    pub fn send_packet(
        &mut self,
        now: Duration,
        stack: &mut Interface,
        card: &mut impl phy::Device,
    ) -> bool {
        stack.poll_egress(instant(now), card, &mut self.sockets) != PollResult::None
    }

    /// When it next has a packet to send.
    pub fn due(&self, now: Duration, stack: &mut Interface) -> Option<Duration> {
        let micros = stack.poll_at(instant(now), &self.sockets)?.total_micros();
        let micros = (micros.max(0) as u64).div_ceil(CLOCK_RATE.into());
        Some(Duration::from_micros(micros))
    }
}

impl<P: Platform> Drop for LoneSocket<P> {
    fn drop(&mut self) {
        self.sockets.remove(self.handle);
        // SAFETY: the frames came from `allocate`, and the socket that used them is gone.
        unsafe { self.platform.release(self.frames) }
    }
}
