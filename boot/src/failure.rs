//! The two ways to stop: a fatal condition, which a restart would not cure, and a crash.

use core::fmt::{Display, Write};
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::{console, cpu, memory};

const NO_CORE: usize = usize::MAX;
/// How `alloc` begins its panic message when the heap refuses it.
const HEAP_REFUSAL: &str = "memory allocation of ";

static FAILED_CORE: AtomicUsize = AtomicUsize::new(NO_CORE);
static BOOTING: AtomicBool = AtomicBool::new(true);
static ACTION: spin::Once<fn() -> !> = spin::Once::new();
static LISTENER: spin::Once<fn(Failure, &str)> = spin::Once::new();

/// Why the machine stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A call of [`fatal`].
    Fatal,
    /// A panic or an exception.
    Panic,
    /// The [`watchdog`](crate::watchdog) has found a core stuck.
    Stuck,
}

/// Has `listener` called after a failure has been printed, with the console's last lines. Only the
/// first call counts.
///
/// It runs on the failing core. The others have been stopped and may hold any lock, so it must not
/// allocate or free.
pub fn on_failure(listener: fn(Failure, &str)) {
    LISTENER.call_once(|| listener);
}

fn tell_listener(failure: Failure) {
    if let Some(listener) = LISTENER.get() {
        console::tail::lend(|lines| listener(failure, lines));
    }
}

/// Prints `fatal: ` and the message, and halts every core.
///
/// It is for what a restart would not cure, so the message should name the cure.
///
/// ```no_run
/// boot::fatal(format_args!("found {} network cards; attach one", 0));
/// ```
pub fn fatal(message: impl Display) -> ! {
    if take_over() {
        console::line(format_args!("fatal: {message}"));
        tell_listener(Failure::Fatal);
    }
    cpu::halt()
}

/// Marks the end of the kernel's own start-up.
///
/// Until then an exhausted heap is [`fatal`], since it would run out again after a restart.
/// From then on it is a panic like any other.
pub fn finish_booting() {
    BOOTING.store(false, SeqCst);
}

pub(crate) fn set_action(action: fn() -> !) {
    ACTION.call_once(|| action);
}

/// The panic handler that `entry!` installs.
pub fn panic(info: &PanicInfo) -> ! {
    let message = info.message();
    let mut opening = heapless::String::<{ HEAP_REFUSAL.len() }>::new();
    let _cut_short = write!(opening, "{message}");
    if opening == HEAP_REFUSAL && BOOTING.load(SeqCst) {
        memory::exhausted("the heap");
    }
    match info.location() {
        Some(place) => crash(
            Failure::Panic,
            format_args!("{message}, at {place}"),
            cpu::dump::own_callers,
        ),
        None => crash(Failure::Panic, message, cpu::dump::own_callers),
    }
}

/// Stops the other cores, prints the cause and the details, and does what the kernel chose.
pub(crate) fn crash(failure: Failure, cause: impl Display, details: impl FnOnce()) -> ! {
    static ACTED: AtomicBool = AtomicBool::new(false);
    if take_over() {
        console::line(format_args!("panic: core {}: {cause}", cpu::current()));
        details();
        tell_listener(failure);
    }
    match ACTION.get() {
        Some(action) if !ACTED.swap(true, SeqCst) => action(),
        _ => cpu::halt(),
    }
}

/// Whether another core has failed, so that this one must stop.
pub(crate) fn elsewhere() -> bool {
    ![NO_CORE, cpu::current()].contains(&FAILED_CORE.load(SeqCst))
}

/// Whether any core has failed.
pub(crate) fn anywhere() -> bool {
    FAILED_CORE.load(SeqCst) != NO_CORE
}

/// Makes this core the only one that runs, and frees the console for it. Returns false if this
/// core failed again while it reported, so that it had better print no more.
fn take_over() -> bool {
    let first = FAILED_CORE.compare_exchange(NO_CORE, cpu::current(), SeqCst, SeqCst);
    if elsewhere() {
        cpu::halt();
    }
    console::seize(cpu::interrupt_others);
    first.is_ok()
}
