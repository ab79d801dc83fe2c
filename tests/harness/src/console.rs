//! The appliance's console, kept apart for each test.

use std::cell::RefCell;

thread_local!(static LINES: RefCell<String> = const { RefCell::new(String::new()) });

struct Console;

impl log::Log for Console {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = format!("{}\n", record.args());
        print!("{line}");
        LINES.with_borrow_mut(|lines| lines.push_str(&line));
    }

    fn flush(&self) {}
}

pub fn attach() {
    if log::set_logger(&Console).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

/// What has been printed since the last call.
pub fn console() -> String {
    LINES.take()
}
