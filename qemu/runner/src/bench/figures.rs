//! Every sample of every measure, and what they come to.

use serde_json::{Map, Value, json};

use super::Racer;

/// The value that `percent` of the samples do not exceed, by nearest rank.
pub(super) fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied()
}

#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub(super) lowest: f64,
    pub(super) median: f64,
    pub(super) highest: f64,
}

#[derive(Clone)]
pub(super) struct Measure {
    pub(super) name: String,
    /// One for each round, by target.
    samples: [Vec<f64>; Racer::ALL.len()],
}

impl Measure {
    pub(super) fn spread(&self, target: Racer) -> Option<Spread> {
        let at = |percent| percentile(&self.samples[target as usize], percent);
        Some(Spread {
            lowest: at(0)?,
            median: at(50)?,
            highest: at(100)?,
        })
    }

    pub(super) fn is_rate(&self) -> bool {
        self.name.ends_with("_iops") || self.name.ends_with("_mib_s")
    }

    /// How many times better Pollux's median is than the `peer`'s.
    pub(super) fn advantage(&self, peer: Racer) -> Option<f64> {
        let ratio = self.spread(Racer::Pollux)?.median / self.spread(peer)?.median;
        Some(if self.is_rate() { ratio } else { ratio.recip() }).filter(|times| times.is_finite())
    }

    fn to_json(&self) -> Value {
        let mut object = Map::new();
        for (key, target) in Racer::ALL.map(|it| (it.key(), it)) {
            let Some(spread) = self.spread(target) else {
                continue;
            };
            object.insert(key.into(), json!(rounded(spread.median)));
            if self.samples[target as usize].len() > 1 {
                let range = [spread.lowest, spread.highest].map(rounded);
                object.insert(format!("{key}_range"), json!(range));
            }
        }
        object.into()
    }
}

/// The measures, in the order in which they were first taken.
#[derive(Clone, Default)]
pub(super) struct Figures(pub(super) Vec<Measure>);

impl Figures {
    pub(super) fn add(&mut self, name: &str, target: Racer, sample: f64) {
        let known = self.0.iter().position(|measure| measure.name == name);
        let index = known.unwrap_or_else(|| {
            self.0.push(Measure {
                name: name.into(),
                samples: Default::default(),
            });
            self.0.len() - 1
        });
        self.0[index].samples[target as usize].push(sample);
    }

    /// Those that have any sample, and always Pollux.
    pub(super) fn racers(&self) -> Vec<Racer> {
        let has_raced = |&racer: &Racer| self.0.iter().any(|it| it.spread(racer).is_some());
        let peers = Racer::ALL[1..].iter().copied().filter(has_raced);
        [Racer::Pollux].into_iter().chain(peers).collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<&Measure> {
        self.0.iter().find(|measure| measure.name == name)
    }

    pub(super) fn to_json(&self) -> Value {
        let measures = self.0.iter();
        measures.map(|each| (&each.name, each.to_json())).collect()
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

/// A number for people: whole from 100 on, and with its thousands apart.
pub(super) fn readable(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..1.0 => 3,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    let mut text = format!("{value:.decimals$}");
    let digits = text.find('.').unwrap_or(text.len());
    for at in (1..digits).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::bench) fn sample() -> Figures {
        let mut figures = Figures::default();
        for (pollux, peer) in [(9000.0, 500.0), (1000.0, 400.0), (6000.0, 300.0)] {
            figures.add("read_4k_iops", Racer::Pollux, pollux);
            figures.add("read_4k_iops", Racer::Nvmet, peer);
        }
        figures.add("read_4k_iops", Racer::Spdk, 1500.0);
        figures.add("boot_ms", Racer::Pollux, 500.0);
        figures.add("boot_ms", Racer::Nvmet, 4000.0);
        figures.add("firmware_kib", Racer::Pollux, 700.5);
        figures
    }

    #[test]
    fn json_has_medians_ranges_and_a_peer_only_where_there_is_one() {
        let expected = json!({
            "read_4k_iops": {
                "pollux": 6000.0, "pollux_range": [1000.0, 9000.0],
                "peer": 400.0, "peer_range": [300.0, 500.0],
                "spdk": 1500.0,
            },
            "boot_ms": {"pollux": 500.0, "peer": 4000.0},
            "firmware_kib": {"pollux": 700.5},
        });
        assert_eq!(sample().to_json(), expected);
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        let found = [0, 50, 99, 100].map(|percent| percentile(&samples, percent).unwrap());
        assert_eq!(found, [1.0, 100.0, 198.0, 200.0]);
        assert_eq!(percentile(&[], 50), None);
    }

    #[test]
    fn numbers_are_readable() {
        let texts = [0.0, 0.0625, 12.34, 999.6, 123_456.0, 1_234_567.0].map(readable);
        assert_eq!(
            texts,
            ["0", "0.062", "12.3", "1,000", "123,456", "1,234,567"]
        );
    }
}
