//! The figures as a table, each beside the goal that Pollux has set itself.

use std::fmt;

use super::figures::{Figures, Measure, Spread, readable};
use super::{TARGETS, name};
use crate::cli::Target;

enum Goal {
    /// This many times better than nvmet.
    Times(f64),
    AtMost(f64),
    AtLeast(f64),
}

impl Goal {
    fn of(measure: &str) -> &'static [Self] {
        match measure {
            "read_4k_iops" | "write_4k_iops" | "read_4k_deep_iops" | "write_4k_deep_iops"
            | "boot_ms" => &[Self::Times(10.0)],
            "read_4k_latency_us" | "read_4k_latency_p99_us" => &[Self::Times(4.0)],
            "read_128k_mib_s" | "write_128k_mib_s" | "drive_read_4k_iops" => &[Self::Times(3.0)],
            "smallest_machine_mib" => &[Self::Times(3.0), Self::AtMost(32.0)],
            "drive_read_4k_percent_of_bare" => &[Self::AtLeast(90.0)],
            "idle_cpu_percent" => &[Self::AtMost(15.0)],
            "firmware_kib" => &[Self::AtMost(4096.0)],
            "read_4k_instructions" => &[Self::AtMost(450.0)],
            "drive_read_4k_instructions" => &[Self::AtMost(750.0)],
            "tcp_read_4k_iops" | "tcp_write_4k_iops" => &[Self::Times(2.0)],
            "tcp_read_128k_mib_s" | "tcp_write_128k_mib_s" => &[Self::Times(1.0)],
            _ if measure.starts_with("tls_") && !measure.ends_with("_percent") => {
                &[Self::Times(1.5)]
            }
            _ if measure.starts_with("roce_") => &[Self::AtLeast(90.0)],
            _ if measure.starts_with("fio_") => &[Self::Times(1.0)],
            _ => &[],
        }
    }

    fn verdict(&self, measure: &Measure) -> String {
        let own = measure.spread(Target::Pollux);
        let (goal, is_met) = match *self {
            Self::Times(least) => (
                format!("{least}x"),
                measure.advantage().is_some_and(|times| times >= least),
            ),
            Self::AtMost(most) => (
                format!("at most {}", readable(most)),
                own.is_some_and(|own| own.median <= most),
            ),
            Self::AtLeast(least) => (
                format!("at least {}", readable(least)),
                own.is_some_and(|own| own.median >= least),
            ),
        };
        format!("{goal}: {}", if is_met { "met" } else { "MISSED" })
    }
}

pub(super) struct Table<'a>(pub(super) &'a Figures);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [own, peer] = TARGETS.map(name);
        let heading = ["Median (range)", own, peer, "Advantage", "Goal"].map(String::from);
        let measures = self.0.0.iter();
        let (shares, results): (Vec<_>, Vec<_>) = measures.partition(|each| is_share(each));
        let mut rows = vec![heading];
        rows.extend(results.into_iter().map(row));
        if !shares.is_empty() {
            rows.push(Default::default());
            rows.extend(shares.into_iter().map(row));
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max();
        for row in &rows {
            let cells = row.iter().enumerate();
            let padded = cells.map(|(at, cell)| format!("{cell:0$}", width(at).unwrap_or(0)));
            writeln!(f, "{}", Vec::from_iter(padded).join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// Shares of a core explain the results, and are neither better nor worse for being high.
fn is_share(measure: &Measure) -> bool {
    measure.name.ends_with("_busy_percent")
}

fn row(measure: &Measure) -> [String; 5] {
    let [own, peer] = TARGETS.map(|target| measure.spread(target).map(cell).unwrap_or_default());
    let advantage = measure.advantage().filter(|_| !is_share(measure));
    let advantage = advantage.map(|times| format!("{times:.2}x"));
    let goals = Goal::of(&measure.name).iter();
    let verdicts = Vec::from_iter(goals.map(|goal| goal.verdict(measure))).join("; ");
    let name = measure.name.clone();
    [name, own, peer, advantage.unwrap_or_default(), verdicts]
}

fn cell(spread: Spread) -> String {
    let [lowest, median, highest] = [spread.lowest, spread.median, spread.highest].map(readable);
    if lowest == highest {
        median
    } else {
        format!("{median} ({lowest} to {highest})")
    }
}

#[cfg(test)]
mod tests {
    use super::super::figures::tests::sample;

    #[test]
    fn each_goal_is_met_or_missed() {
        let expected = "\
Median (range)  Pollux                  nvmet             Advantage  Goal
read_4k_iops    6,000 (1,000 to 9,000)  400 (300 to 500)  15.00x     10x: met
boot_ms         500                     4,000             8.00x      10x: MISSED
firmware_kib    700                                                  at most 4,096: met
";
        assert_eq!(super::Table(&sample()).to_string(), expected);
    }
}
