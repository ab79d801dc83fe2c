//! `pollux logs`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use runner::note;
use serde_json::Value;

use super::client::Unanswered;
use super::report::{items, log_line};
use super::{connect, print};
use crate::cli::Remote;

const PERIOD: Duration = Duration::from_millis(500);

pub(crate) fn logs(remote: &Remote, follow: bool) -> Result<ExitCode> {
    let client = connect(remote)?;
    let (mut reader, mut is_cut_off) = (Reader::default(), false);
    loop {
        match client.get(&format!("log?from={}", reader.next)) {
            Ok((_, page)) => {
                is_cut_off = false;
                match reader.take(&page) {
                    Some(lines) if print(&lines)? => continue,
                    None if follow => {}
                    _ => return Ok(ExitCode::SUCCESS),
                }
            }
            // An appliance that has answered before may be restarting.
            Err(error) if follow && !reader.boot.is_null() && error.is::<Unanswered>() => {
                if !std::mem::replace(&mut is_cut_off, true) {
                    note("the appliance does not answer; waiting for it");
                }
            }
            Err(error) => return Err(error),
        }
        std::thread::sleep(PERIOD);
    }
}

/// A place in an appliance's log.
#[derive(Default)]
struct Reader {
    boot: Value,
    next: u64,
}

impl Reader {
    /// Gives what to print for the page that was asked for, or `None` at the end of the log.
    fn take(&mut self, page: &Value) -> Option<String> {
        let before = std::mem::replace(&mut self.boot, page["boot"].clone());
        if !before.is_null() && before != self.boot {
            self.next = 0;
            return Some("-- the appliance has restarted --\n".into());
        }
        let lines = items(&page["log"]);
        let [first, last] = [lines.first()?, lines.last()?].map(|it| it["number"].as_u64());
        let mut text = match first?.checked_sub(self.next)? {
            0 => String::new(),
            lost => format!("-- {lost} lines are no longer kept --\n"),
        };
        text.extend(lines.iter().map(|line| log_line(line) + "\n"));
        self.next = last?.saturating_add(1);
        Some(text)
    }
}

#[test]
fn a_reader_tells_of_gaps_and_starts_again_after_a_restart() {
    let page = |boot: &str, numbers: &[u64]| {
        let line = |it| serde_json::json!({"number": it, "level": "info", "text": "x"});
        serde_json::json!({"boot": boot, "log": Vec::from_iter(numbers.iter().map(line))})
    };
    let mut reader = Reader::default();
    assert_eq!(reader.take(&page("a", &[0, 1])).unwrap().lines().count(), 2);
    assert_eq!((reader.take(&page("a", &[])), reader.next), (None, 2));
    assert!(reader.take(&page("a", &[7])).unwrap().contains("5 lines"));
    assert!(reader.take(&page("b", &[8])).unwrap().contains("restarted"));
    assert_eq!(reader.next, 0);
}
