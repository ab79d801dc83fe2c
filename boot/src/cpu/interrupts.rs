//! Sleeping, waking, and the handlers of device interrupts.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::Ordering;
use core::time::Duration;

use spin::mutex::SpinMutex;

use super::apic::{self, SPURIOUS_VECTOR, TIMER_VECTOR};
use crate::clock;

const DEVICE_VECTORS: Range<u8> = 0x30..TIMER_VECTOR;

type Handler = Arc<dyn Fn() + Send + Sync>;

static HANDLERS: SpinMutex<BTreeMap<u8, Handler>> = SpinMutex::new(BTreeMap::new());

/// An interrupt vector with a handler. Dropping it frees both.
#[derive(Debug)]
pub(crate) struct Vector(u8);

impl Vector {
    pub fn allocate(handler: Handler) -> Option<Self> {
        let mut handlers = HANDLERS.lock();
        let number = DEVICE_VECTORS.clone().find(|n| !handlers.contains_key(n))?;
        handlers.insert(number, handler);
        Some(Self(number))
    }

    pub fn number(&self) -> u8 {
        self.0
    }
}

impl Drop for Vector {
    fn drop(&mut self) {
        // Bound to a name, so that the handler is dropped after the lock is released.
        let _handler = HANDLERS.lock().remove(&self.0);
    }
}

/// Halts the calling core for up to `limit`, with a resolution of about a microsecond.
///
/// It returns early after a [`wake`] or a device's interrupt, even one that came before the
/// call, and now and then for no reason: check what you wait for in a loop. The handlers of
/// all pending interrupts have run when it returns. With a limit of zero it only runs them.
pub fn sleep(limit: Duration) {
    if !limit.is_zero() {
        apic::set_timer(clock::timer_ticks(limit));
        // SAFETY: an interrupt only notes its vector. None comes between `sti` and `hlt`.
        unsafe { asm!("sti", "hlt", "cli") };
        apic::set_timer(0);
        dispatch();
    }
    loop {
        // SAFETY: as above.
        unsafe { asm!("sti", "nop", "cli") };
        if !dispatch() {
            break;
        }
    }
}

/// Ends that core's current [`sleep`], or else its next one. It sees all earlier stores.
///
/// Nothing happens if there is no such core.
pub fn wake(core: usize) {
    if let Some(id) = super::apic_id(core) {
        apic::send(id, apic::Message::Wake);
    }
}

/// Handles the interrupt that this core has just noted, and tells whether there was one.
fn dispatch() -> bool {
    let noted = &super::slot(super::current()).vector;
    let vector = noted.swap(0, Ordering::Relaxed) as u8;
    if vector == 0 || vector == SPURIOUS_VECTOR {
        return false;
    }
    apic::end_interrupt();
    if DEVICE_VECTORS.contains(&vector) {
        let handler = HANDLERS.lock().get(&vector).cloned();
        handler.inspect(|handler| handler());
    }
    true
}
