//! What the appliance asks of a drive, and the drivers that provide it.
//!
//! A driver implements [`DriveQueue`]. The appliance uses it through a [`Channel`], which is safe.
//!
//! [`intel`] drives network cards instead.
#![no_std]

extern crate alloc;

mod channel;
pub mod intel;
mod monitor;
pub mod nvme;
mod recovery;
mod route;
mod slots;
#[cfg(feature = "virtio")]
pub mod virtio;
mod watch;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::pin::{Pin, pin};
use core::sync::atomic::AtomicU32;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

pub use channel::{Channel, Completion, Io};
pub use monitor::{Health, Monitor};
pub use nvmf::io::Extent;
pub use nvmf::{Shape, Smart};

use dma::Span;

/// The values of [`Geometry::block_shift`] that can be served.
const BLOCK_SHIFTS: RangeInclusive<u8> = 9..=12;

/// Why a drive is not served after a reset.
const CHANGED: &str = "its identity or shape has changed; restart the appliance to serve it";

/// A drive that has been brought up.
#[derive(Debug)]
pub struct Drive<Q> {
    /// Its serial number, without padding.
    pub serial: String,
    /// What kind of drive it is and where, for the console.
    pub description: String,
    /// Its disks, by ascending id.
    pub disks: Vec<Disk>,
    /// Its queues: at most one for each polling core, and at least one if it is to be exported.
    pub queues: Vec<Q>,
}

impl<Q: DriveQueue> Drive<Q> {
    /// What its queues share, if it has any.
    pub fn monitor(&self) -> Option<Arc<Monitor>> {
        self.queues.first()?.monitor()
    }
}

/// One range of blocks on a drive: an NVMe namespace, or a whole virtio drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    /// The NVMe namespace id, or 1.
    pub id: u32,
    /// Its shape and abilities.
    pub geometry: Geometry,
}

/// The shape and abilities of a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The number of blocks.
    pub blocks: u64,
    /// The block size is two to this power, from 512 to 4096 bytes.
    pub block_shift: u8,
    /// The most blocks in one read or write, wherever in a page its data starts. At least 1.
    pub max_transfer_blocks: u32,
    /// Whether the data of a request must also lie within one page.
    pub has_one_segment: bool,
    /// The sizes of write that suit it.
    pub shape: Shape,
    /// The most blocks in one [`Action::WriteZeroes`], or 0 if there is no such command.
    pub max_zero_blocks: u32,
    /// The most blocks in one [`Action::Discard`], or 0 if there is no such command.
    pub max_discard_blocks: u32,
    /// Whether a completed write may still be lost at a power cut.
    pub write_cache: bool,
    /// Whether the drive honours [`Request::force_unit_access`].
    pub force_unit_access: bool,
    /// Whether the drive refuses writes.
    pub read_only: bool,
}

impl Geometry {
    /// The most blocks in one request with `action`.
    #[inline]
    pub fn most_blocks(&self, action: Action) -> u32 {
        match action {
            Action::Read | Action::Write => self.max_transfer_blocks,
            Action::WriteZeroes { .. } => self.max_zero_blocks,
            Action::Discard => self.max_discard_blocks,
            Action::Flush => 0,
        }
    }
}

/// A shape from sizes in blocks, of which 0 says nothing. A physical block must fit one request.
fn shape(physical: u32, preferred: u32, optimal: u32, max_transfer_blocks: u32) -> Shape {
    let less_one = |blocks: u32| u16::try_from(blocks.saturating_sub(1)).unwrap_or(0);
    let is_sound = physical.is_power_of_two() && physical <= max_transfer_blocks;
    let physical = if is_sound { less_one(physical) } else { 0 };
    Shape {
        physical,
        preferred: less_one(preferred).max(physical),
        optimal: less_one(optimal),
    }
}

/// What a [`Request`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Fills the data from the blocks.
    Read,
    /// Stores the data.
    Write,
    /// Makes every completed write of the disk durable, whichever queue it came by.
    Flush,
    /// Says that the blocks' contents are no longer needed.
    Discard,
    /// Makes the blocks read as zeroes.
    WriteZeroes {
        /// Whether the drive may give their space up.
        deallocate: bool,
    },
}

/// One command for a drive. It always keeps within the disk's [`Geometry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The caller's name for it, handed back on completion.
    pub tag: u64,
    /// The id of the disk.
    pub disk: u32,
    /// What to do.
    pub action: Action,
    /// Where, in the disk's own blocks. Empty for a flush only.
    pub extent: Extent,
    /// Whether a write, or a write of zeroes, must be durable before it completes.
    pub force_unit_access: bool,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriveError {
    /// The drive could not do it this time.
    Failed,
    /// The medium is damaged, and the drive says that trying again will not help.
    Medium,
    /// The drive will never take this request.
    Refused,
    /// The drive has no space left for the blocks.
    Full,
    /// The drive is write-protected.
    WriteProtected,
    /// The flush is done, but it is the disk's first since a reset emptied its cache.
    CacheLost,
}

/// The queue has no room until an earlier request completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueFull;

/// One core's queue on a drive. No method blocks, and none locks or allocates while the drive
/// is healthy.
///
/// # Safety
///
/// [`poll`](Self::poll) reports a request only once the drive can no longer reach its data.
#[expect(
    unsafe_code,
    reason = "a drive keeps using the data after `submit` returns"
)]
pub unsafe trait DriveQueue: Send + 'static {
    /// Queues `request`. The drive need not see it before the next [`poll`](Self::poll).
    ///
    /// `data` is dword-aligned and as long as the extent for a read or write, and otherwise
    /// empty. An idle queue takes any request.
    ///
    /// # Safety
    ///
    /// The pages of `data` stay allocated until `poll` has reported the request.
    unsafe fn submit(&mut self, request: &Request, data: Span<'_>) -> Result<(), QueueFull>;

    /// Tells the drive of new requests, and reports each finished one, once, by its tag. The
    /// drive has then let go of its data for good.
    ///
    /// It also times requests out and resets the drive, which takes all its queues: keep every
    /// one, and poll each at least every few milliseconds, even while it is idle.
    fn poll(&mut self, now: Duration, finished: impl FnMut(u64, Result<(), DriveError>));

    /// The drive's monitor, which all its queues share. A drive without one is always healthy.
    fn monitor(&self) -> Option<Arc<Monitor>> {
        None
    }

    /// Counts the resets that may have emptied the drive's cache. It grows only while no request
    /// can succeed.
    fn cache_losses(&self) -> Arc<AtomicU32> {
        self.monitor()
            .map_or_else(Arc::default, |it| it.cache_losses.clone())
    }
}

/// Lets a drive reach memory or not. Returns whether that took effect.
#[cfg(feature = "virtio")]
pub fn set_bus_mastering(function: &mut boot::pci::Function, on: bool) -> bool {
    const COMMAND: u16 = 0x04;
    const BUS_MASTER: u32 = 1 << 2;
    match on {
        true => function.enable_bus_mastering(),
        false => function.disable_bus_mastering(),
    }
    // The answer to a read arrives after all that the drive wrote before it.
    match function.read_config(COMMAND) {
        u32::MAX => !on,
        command => (command & BUS_MASTER != 0) == on,
    }
}

/// Takes the next of some `steps`. They are futures so that they can be taken between other work.
/// Nothing wakes them.
pub fn poll_once<F: Future + ?Sized>(steps: Pin<&mut F>) -> Poll<F::Output> {
    steps.poll(&mut Context::from_waker(Waker::noop()))
}

/// Spins until `steps` end.
pub fn block_on<T>(steps: impl Future<Output = T>) -> T {
    let mut steps = pin!(steps);
    loop {
        match poll_once(steps.as_mut()) {
            Poll::Ready(value) => return value,
            Poll::Pending => core::hint::spin_loop(),
        }
    }
}

/// A drive's name for itself, without its padding, and with `?` for each byte that is not
/// printable ASCII.
fn printable(text: &[u8]) -> String {
    let text = String::from_iter(text.iter().map(|&byte| char::from(byte)));
    text.trim_matches([' ', '\0'])
        .replace(|character| !matches!(character, ' '..='~'), "?")
}
