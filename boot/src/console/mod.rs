//! The console: the first serial port, or the screen if there is none. It is `log`'s backend.
#![allow(unsafe_code)]

mod format;
mod screen;

use core::fmt::{self, Display, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use spin::mutex::SpinMutex;
use uart_16550::backend::PioBackend;
use uart_16550::spec::registers::{IER, LSR};
use uart_16550::{BaudRate, Config, Uart16550};

use crate::clock;
pub(crate) use screen::Framebuffer;
use screen::Screen;

const COM1: u16 = 0x3f8;
/// How long a failing core lets another finish its line: some tenths of a second.
const PATIENCE_CYCLES: u64 = 1 << 30;

static CONSOLE: SpinMutex<Console> = SpinMutex::new(Console {
    device: Device::Absent,
    in_line: false,
});

struct Console {
    device: Device,
    /// Whether a line has been begun and not ended.
    in_line: bool,
}

enum Device {
    Absent,
    Serial(Uart16550<PioBackend>),
    Screen(Screen),
}

impl Write for Device {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        match self {
            Self::Absent => {}
            Self::Serial(port) => port.send_bytes_exact(text.as_bytes()),
            Self::Screen(screen) => text.chars().for_each(|character| screen.put(character)),
        }
        Ok(())
    }
}

pub(crate) fn init() {
    if let Some(port) = open_serial_port() {
        CONSOLE.lock().device = Device::Serial(port);
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

fn open_serial_port() -> Option<Uart16550<PioBackend>> {
    // SAFETY: on a PC this is a serial port or nothing, and only the console uses it.
    let mut port = unsafe { Uart16550::new_port(COM1) }.ok()?;
    let config = Config {
        baud_rate: BaudRate::Baud115200,
        interrupts: IER::empty(),
        check_cts_before_sending: false,
        ..Config::default()
    };
    port.init(config).ok().map(|()| port)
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
    let start = clock::cycles();
    let sending = |console: &mut Console| match &mut console.device {
        Device::Serial(port) => !port.lsr().contains(LSR::TRANSMITTER_EMPTY),
        _ => false,
    };
    while CONSOLE.try_lock().is_none_or(|mut held| sending(&mut held)) && is_patient(start) {}
}

/// Frees the console for a failing core. `stop_others` must stop every other core for good.
pub(crate) fn seize(stop_others: impl FnOnce()) {
    let start = clock::cycles();
    let mut held = None;
    while held.is_none() && is_patient(start) {
        held = CONSOLE.try_lock();
    }
    stop_others();
    if held.is_none() {
        // SAFETY: the holder is this core's interrupted code or a stopped core. Neither resumes.
        unsafe { CONSOLE.force_unlock() };
    }
}

fn is_patient(since: u64) -> bool {
    clock::cycles().wrapping_sub(since) < PATIENCE_CYCLES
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
        }
    }

    fn flush(&self) {
        flush();
    }
}
