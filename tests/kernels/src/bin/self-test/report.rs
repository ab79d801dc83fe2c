//! The report: a line for each assumption, and a total.

use core::fmt::Debug;

use boot::log::info;

#[derive(Default)]
pub struct Report {
    held: usize,
    differed: usize,
}

impl Report {
    pub fn expect<T: Debug + PartialEq>(&mut self, assumption: &str, seen: T, expected: T) {
        if seen == expected {
            self.held += 1;
            info!("holds: {assumption}");
        } else {
            self.differed += 1;
            info!("DIFFERS: {assumption}: expected {expected:?}, but saw {seen:?}");
        }
    }

    /// Prints the total, and gives `None` if anything differed.
    pub fn conclude(self) -> Option<()> {
        info!(
            "end of report: {} hold, {} differ",
            self.held, self.differed
        );
        (self.differed == 0).then_some(())
    }
}
