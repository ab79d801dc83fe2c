//! The main figures as an SVG: a bar for each target.

use std::fmt;

use super::Racer;
use super::figures::{Figures, Measure, readable};

const ROWS: [(&str, &str); 10] = [
    ("read_4k_iops", "4 KiB random read, IOPS"),
    ("write_4k_iops", "4 KiB random write, IOPS"),
    ("read_128k_mib_s", "128 KiB read, MiB/s"),
    ("write_128k_mib_s", "128 KiB write, MiB/s"),
    ("drive_read_4k_iops", "4 KiB read from a drive, IOPS"),
    ("tcp_read_4k_iops", "4 KiB read over TCP, IOPS"),
    ("tcp_write_128k_mib_s", "128 KiB write over TCP, MiB/s"),
    ("fio_read_4k_iops", "4 KiB read by Linux and fio, IOPS"),
    ("read_4k_latency_us", "4 KiB read latency, µs"),
    ("boot_ms", "Power-on to first connect, ms"),
];
const TITLE: &str = "Each target on one core, in QEMU, on a model of the adapter";
const SUBTITLE: &str =
    "Bars are medians, and lines span the rounds. No real hardware was measured.";
const COLOURS: [&str; 3] = ["#2f7de1", "#b4bac2", "#e0a458"];

const WIDTH: usize = 780;
const MARGIN: usize = 16;
const HEADER: usize = 68;
const ROW: usize = 63;
const BAR: usize = 17;
const BARS_AT: f64 = 270.0;
const LONGEST_BAR: f64 = 380.0;

pub(super) struct Chart<'a>(pub(super) &'a Figures);

impl fmt::Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let measured = |&(name, title)| Some((self.0.get(name)?, title));
        let rows = Vec::from_iter(ROWS.iter().filter_map(measured));
        let height = HEADER + rows.len() * ROW;
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" fill="white"/>
<text x="{MARGIN}" y="26" font-size="15" font-weight="bold">{TITLE}</text>
<text x="{MARGIN}" y="46" fill="#59636e">{SUBTITLE}</text>"##
        )?;
        for (index, (measure, title)) in rows.into_iter().enumerate() {
            let top = HEADER + index * ROW;
            writeln!(f, r#"<g transform="translate(0 {top})">"#)?;
            caption(f, measure, title)?;
            bars(f, measure)?;
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}

fn caption(f: &mut fmt::Formatter<'_>, measure: &Measure, title: &str) -> fmt::Result {
    let better = if measure.is_rate() { "more" } else { "less" };
    let times = |&peer: &Racer| {
        Some(format!(
            "{:.1}× {}; ",
            measure.advantage(peer)?,
            peer.name()
        ))
    };
    let advantage = String::from_iter(Racer::ALL[1..].iter().filter_map(times));
    writeln!(
        f,
        r##"<text x="{MARGIN}" y="13">{title}</text>
<text x="{MARGIN}" y="30" font-size="12" fill="#59636e">{advantage}{better} is better</text>"##
    )
}

fn bars(f: &mut fmt::Formatter<'_>, measure: &Measure) -> fmt::Result {
    let spreads = Racer::ALL.map(|target| measure.spread(target));
    let highest = spreads.iter().flatten().map(|spread| spread.highest);
    let scale = LONGEST_BAR / highest.fold(f64::MIN_POSITIVE, f64::max);
    for (index, spread) in spreads.into_iter().enumerate() {
        let Some(spread) = spread else { continue };
        let (top, colour, target) = (index * BAR, COLOURS[index], Racer::ALL[index].name());
        let (length, value) = (spread.median * scale, readable(spread.median));
        let [from, to] = [spread.lowest, spread.highest].map(|end| end * scale);
        writeln!(
            f,
            r##"<g transform="translate({BARS_AT} {top})"><rect width="{length:.1}" height="15" fill="{colour}"/><path d="M{from:.1} 7.5H{to:.1}" stroke="#1f2328"/><text x="{to:.1}" dx="6" y="12">{target} {value}</text></g>"##
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::figures::tests::sample;

    #[test]
    fn bars_are_in_proportion() {
        let svg = super::Chart(&sample()).to_string();
        let bars = svg.split(r#")"><rect width=""#).skip(1);
        let lengths = Vec::from_iter(bars.map(|rest| rest.split('"').next().unwrap()));
        assert_eq!(lengths, ["253.3", "16.9", "63.3", "47.5", "380.0"]);
        assert!(
            svg.contains("15.0× nvmet; 4.0× SPDK; more is better")
                && svg.contains("8.0× nvmet; less is better")
        );
    }
}
