//! The figures as a table, each beside the goal that Pollux has set itself.

use std::fmt;

use super::Racer;
use super::figures::{Figures, Measure, Spread, readable};

enum Goal {
    /// This many times better than nvmet.
    Times(f64),
    TimesSpdk(f64),
    AtMost(f64),
    AtLeast(f64),
}

impl Goal {
    fn of(measure: &str) -> &'static [Self] {
        match measure {
            "read_4k_iops" | "write_4k_iops" => &[Self::Times(10.0), Self::TimesSpdk(5.0)],
            "read_4k_deep_iops" | "write_4k_deep_iops" | "boot_ms" => &[Self::Times(10.0)],
            "read_4k_latency_us" => &[Self::Times(4.0), Self::TimesSpdk(3.0)],
            "read_4k_latency_p99_us" => &[Self::Times(4.0)],
            "read_128k_mib_s" => &[Self::Times(3.0)],
            "write_128k_mib_s" => &[Self::Times(3.0), Self::TimesSpdk(2.5)],
            "drive_read_4k_iops" => &[Self::Times(3.0), Self::TimesSpdk(1.0)],
            "drive_write_4k_iops" | "drive_read_1m_mib_s" => &[Self::TimesSpdk(1.0)],
            "smallest_machine_mib" => &[Self::Times(3.0), Self::AtMost(32.0)],
            "drive_read_4k_percent_of_bare" => &[Self::AtLeast(90.0)],
            "idle_cpu_percent" => &[Self::AtMost(15.0)],
            "firmware_kib" => &[Self::AtMost(4096.0)],
            "read_4k_instructions" => &[Self::AtMost(450.0)],
            "drive_read_4k_instructions" => &[Self::AtMost(750.0)],
            "tcp_read_4k_iops" | "tcp_write_4k_iops" => &[Self::Times(2.0), Self::TimesSpdk(4.0)],
            "tcp_read_128k_mib_s" | "tcp_write_128k_mib_s" => {
                &[Self::Times(1.0), Self::TimesSpdk(2.5)]
            }
            _ if measure.starts_with("tls_") && !measure.ends_with("_percent") => {
                &[Self::Times(1.5)]
            }
            _ if measure.starts_with("roce_") => &[Self::AtLeast(90.0)],
            _ if measure.starts_with("fio_") => &[Self::Times(1.0)],
            _ => &[],
        }
    }

    /// `None` if the peer has not raced.
    fn verdict(&self, measure: &Measure) -> Option<String> {
        let own = measure.spread(Racer::Pollux);
        let (goal, is_met) = match *self {
            Self::Times(least) => (
                format!("{least}x"),
                measure.advantage(Racer::Nvmet)? >= least,
            ),
            Self::TimesSpdk(least) => (
                format!("{least}x SPDK"),
                measure.advantage(Racer::Spdk)? >= least,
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
        Some(format!("{goal}: {}", if is_met { "met" } else { "MISSED" }))
    }
}

pub(super) struct Table<'a>(pub(super) &'a Figures);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let racers = self.0.racers();
        let names = racers.iter().map(|it| it.name());
        let heading = ["Median (range)"].into_iter().chain(names);
        let heading = Vec::from_iter(heading.chain(["Advantage", "Goal"]).map(String::from));
        let row = |measure| row(measure, &racers);
        let measures = self.0.0.iter();
        let (shares, results): (Vec<_>, Vec<_>) = measures.partition(|each| is_share(each));
        let mut rows = vec![heading];
        rows.extend(results.into_iter().map(row));
        if !shares.is_empty() {
            rows.push(Default::default());
            rows.extend(shares.into_iter().map(row));
        }
        let width = |column: usize| {
            rows.iter()
                .filter_map(|row| Some(row.get(column)?.len()))
                .max()
        };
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

fn row(measure: &Measure, racers: &[Racer]) -> Vec<String> {
    let cells = racers
        .iter()
        .map(|&it| measure.spread(it).map(cell).unwrap_or_default());
    let peers = racers[1..].iter().filter(|_| !is_share(measure));
    let advantages = peers.filter_map(|&it| Some(format!("{:.2}x", measure.advantage(it)?)));
    let verdicts = Goal::of(&measure.name)
        .iter()
        .filter_map(|it| it.verdict(measure));
    let rest = [Vec::from_iter(advantages), Vec::from_iter(verdicts)].map(|it| it.join("; "));
    [measure.name.clone()]
        .into_iter()
        .chain(cells)
        .chain(rest)
        .collect()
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
Median (range)  Pollux                  nvmet             SPDK   Advantage      Goal
read_4k_iops    6,000 (1,000 to 9,000)  400 (300 to 500)  1,500  15.00x; 4.00x  10x: met; 5x SPDK: MISSED
boot_ms         500                     4,000                    8.00x          10x: MISSED
firmware_kib    700                                                             at most 4,096: met
";
        assert_eq!(super::Table(&sample()).to_string(), expected);
    }
}
