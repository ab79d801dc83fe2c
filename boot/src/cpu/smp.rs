//! Starting the other cores, and giving them work.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

use spin::mutex::SpinMutex;
use x86_64::registers::control::Cr3;

use super::apic::{self, Message};
use super::{COUNT, MAX_CORES, Stacks, count, sleep, wake};
use crate::memory::FRAME_SIZE;
use crate::{clock, watchdog};

/// The pause between the messages that start a core.
const STARTUP_PAUSE: Duration = Duration::from_micros(200);
/// Generous, because a virtual core may wait long for a real one.
const STARTUP_LIMIT: Duration = Duration::from_secs(10);

type Work = Box<dyn FnOnce() + Send>;

static WORK: [SpinMutex<Option<Work>>; MAX_CORES] = [const { SpinMutex::new(None) }; MAX_CORES];

/// What the entry code needs to start the next core.
#[repr(C)]
pub struct Startup {
    page_table: AtomicU64,
    stack_top: AtomicU64,
}

/// Cores start one at a time, so they share this.
pub static STARTUP: Startup = Startup {
    page_table: AtomicU64::new(0),
    stack_top: AtomicU64::new(0),
};

/// A running core that has no work yet.
#[derive(Debug)]
pub struct Core(usize);

impl Core {
    /// The core's number, as [`current`](super::current) gives it there.
    pub fn index(&self) -> usize {
        self.0
    }

    /// Starts `work` on the core, and returns at once. The core sleeps when the work has ended.
    pub fn run(self, work: impl FnOnce() + Send + 'static) {
        self.post(work);
    }

    /// The core's last work must have ended, though the core need not be asleep yet.
    pub(super) fn post(&self, work: impl FnOnce() + Send + 'static) {
        *WORK[self.0].lock() = Some(Box::new(work));
        wake(self.0);
    }
}

/// Starts each listed core but the calling one, through the unused page at `low_page`.
pub(crate) fn start_all(apic_ids: &[u32], low_page: Option<u64>) -> Vec<Core> {
    let others = apic_ids.iter().filter(|&&id| Some(id) != super::apic_id(0));
    let page = low_page.map(install_trampoline);
    let mut cores = Vec::new();
    for &id in others {
        match start(id, page) {
            Ok(core) => cores.push(core),
            Err(cause) => log::warn!("the core with APIC id {id} stays off: {cause}"),
        }
    }
    cores
}

/// Returns the page's number.
fn install_trampoline(address: u64) -> u8 {
    unsafe extern "C" {
        static boot_trampoline: u8;
        static boot_trampoline_end: u8;
    }
    let (start, end) = (&raw const boot_trampoline, &raw const boot_trampoline_end);
    // SAFETY: the code is shorter than a page, and this page is mapped RAM that nothing uses.
    unsafe { start.copy_to(address as *mut u8, end.addr() - start.addr()) };
    let page_table = Cr3::read().0.start_address().as_u64();
    STARTUP.page_table.store(page_table, Ordering::Release);
    (address / FRAME_SIZE as u64) as u8
}

fn start(id: u32, page: Option<u8>) -> Result<Core, &'static str> {
    let page = page.ok_or("no memory below 640 KiB is free")?;
    let index = count();
    if index == MAX_CORES {
        return Err("the most cores that are supported already run");
    }
    if !apic::reaches(id) {
        return Err("its id needs x2APIC, which the CPU lacks");
    }
    let stack_top = Stacks::for_core(index).main.top();
    STARTUP.stack_top.store(stack_top, Ordering::Release);

    apic::send(id, Message::Init);
    let deadline = clock::now() + STARTUP_LIMIT;
    // A core ignores the start-up message unless it waits for one, so repeating it is harmless.
    while clock::now() < deadline {
        sleep(STARTUP_PAUSE);
        if count() > index {
            return Ok(Core(index));
        }
        apic::send(id, Message::Startup { page });
    }
    // Park it, or it could start late on the next core's stack.
    apic::send(id, Message::Init);
    clock::delay(STARTUP_PAUSE);
    COUNT.store(index, Ordering::Release);
    Err("it did not answer")
}

/// The first Rust code of every core but the first.
///
/// # Safety
///
/// Only the entry code calls this, on the stack in [`STARTUP`].
pub unsafe extern "C" fn secondary_start() -> ! {
    let index = count();
    super::adopt_slot(index);
    super::install_tables(&Stacks::for_core(index));
    apic::enable();
    COUNT.store(index + 1, Ordering::Release);
    loop {
        sleep(Duration::MAX);
        let work = WORK[index].lock().take();
        if let Some(work) = work {
            work();
            watchdog::release();
        }
    }
}
