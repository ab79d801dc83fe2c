//! The console: the first serial port and the screen. It is `log`'s backend.
#![allow(unsafe_code)]

mod format;
mod screen;
mod serial;
pub(crate) mod tail;

use core::fmt::{self, Display, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use spin::mutex::SpinMutex;

use crate::clock;
pub(crate) use screen::Framebuffer;
use screen::Screen;
use serial::Serial;

static CONSOLE: SpinMutex<Console> = SpinMutex::new(Console {
    serial: None,
    screen: None,
    in_line: false,
    is_kept: true,
});

static LISTENER: spin::Once<fn(&Record)> = spin::Once::new();

struct Console {
    serial: Option<Serial>,
    screen: Option<Screen>,
    /// Whether a line has been begun and not ended.
    in_line: bool,
    /// Whether that line goes to the tail too.
    is_kept: bool,
}

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if let Some(port) = &mut self.serial {
            port.send(text.as_bytes());
        }
        if let Some(screen) = &mut self.screen {
            text.chars().for_each(|character| screen.put(character));
        }
        if self.is_kept {
            tail::add(text);
        }
        Ok(())
    }
}

pub(crate) fn init() {
    let serial = Serial::open();
    CONSOLE.lock().serial = serial;
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Adds the loader's framebuffer, or else VGA text. It needs the heap.
pub(crate) fn add_screen(framebuffer: Option<Framebuffer>) {
    let screen = Screen::open(framebuffer);
    CONSOLE.lock().screen = screen;
}

/// Prints one line, with the time before it and its control characters escaped.
pub(crate) fn line(text: impl Display) {
    print(text, true);
}

/// The same for a line that may hold a secret, and so is in no record of a failure.
pub(crate) fn private_line(text: impl Display) {
    print(text, false);
}

fn print(text: impl Display, is_kept: bool) {
    let console = &mut *CONSOLE.lock();
    if core::mem::replace(&mut console.in_line, true) {
        let _cannot_fail = console.write_str(format::LINE_END);
    }
    console.is_kept = is_kept;
    console.in_line = format::line(console, clock::now(), text).is_err();
}

/// Waits until the serial port has sent all that it holds.
pub(crate) fn flush() {
    let is_idle = |console: &mut Console| console.serial.as_mut().is_none_or(|it| it.is_idle());
    clock::spin_until(|| {
        CONSOLE
            .try_lock()
            .is_some_and(|mut held| is_idle(&mut held))
    });
}

/// Frees the console for a failing core. `stop_others` must stop every other core for good.
pub(crate) fn seize(stop_others: impl FnOnce()) {
    let mut held = None;
    clock::spin_until(|| {
        held = CONSOLE.try_lock();
        held.is_some()
    });
    stop_others();
    if held.is_none() {
        // SAFETY: the holder is this core's interrupted code or a stopped core. Neither resumes.
        unsafe { CONSOLE.force_unlock() };
    }
}

/// Has `listener` called with each log record, after it has been printed. Only the first call counts.
///
/// It runs on the core that logs, with the console unlocked, and must not log.
pub fn on_log(listener: fn(&Record)) {
    LISTENER.call_once(|| listener);
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info | Level::Debug | Level::Trace => "",
        };
        // A core that is about to be stopped must not take the console from the failing one.
        if !crate::failure::elsewhere() {
            line(format_args!("{prefix}{}", record.args()));
            // A stopped core may hold a lock that the listener needs.
            if let Some(listener) = LISTENER.get().filter(|_| !crate::failure::anywhere()) {
                listener(record);
            }
        }
    }

    fn flush(&self) {
        flush();
    }
}
