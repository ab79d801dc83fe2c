//! The console: the first serial port, or the screen if there is none. It is `log`'s backend.
#![allow(unsafe_code)]

mod format;
mod screen;
mod serial;

use core::fmt::{self, Display, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use spin::mutex::SpinMutex;

use crate::clock;
pub(crate) use screen::Framebuffer;
use screen::Screen;
use serial::Serial;

static CONSOLE: SpinMutex<Console> = SpinMutex::new(Console {
    device: Device::Absent,
    in_line: false,
});

static LISTENER: spin::Once<fn(&Record)> = spin::Once::new();

struct Console {
    device: Device,
    /// Whether a line has been begun and not ended.
    in_line: bool,
}

enum Device {
    Absent,
    Serial(Serial),
    Screen(Screen),
}

impl Write for Device {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        match self {
            Self::Absent => {}
            Self::Serial(port) => port.send(text.as_bytes()),
            Self::Screen(screen) => text.chars().for_each(|character| screen.put(character)),
        }
        Ok(())
    }
}

pub(crate) fn init() {
    if let Some(port) = Serial::open() {
        CONSOLE.lock().device = Device::Serial(port);
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Without a serial port, uses the loader's framebuffer, or else VGA text. It needs the heap.
pub(crate) fn fall_back_to_screen(framebuffer: Option<Framebuffer>) {
    let absent = matches!(CONSOLE.lock().device, Device::Absent);
    if let Some(screen) = absent.then(|| Screen::open(framebuffer)).flatten() {
        CONSOLE.lock().device = Device::Screen(screen);
    }
}

/// Prints one line, with the time before it and its control characters escaped.
pub(crate) fn line(text: impl Display) {
    let mut console = CONSOLE.lock();
    if core::mem::replace(&mut console.in_line, true) {
        let _cannot_fail = console.device.write_str(format::LINE_END);
    }
    console.in_line = format::line(&mut console.device, clock::now(), text).is_err();
}

/// Waits until the serial port has sent all that it holds.
pub(crate) fn flush() {
    let is_idle = |console: &mut Console| match &mut console.device {
        Device::Serial(serial) => serial.is_idle(),
        _ => true,
    };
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
