//! The counted figures, which `tests/meter` takes.
//!
//! Its instructions are the firmware's only with the firmware's profile. So it is not part of
//! the runner: Cargo builds it, from the runner's own checkout, when it is first needed.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::Racer;
use super::Stage;
use super::figures::Figures;

const OUTPUT: &str = "meter.out";

pub(super) fn run(stage: &Stage, figures: &mut Figures) -> Result<()> {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    cargo.args(["run", "--quiet", "--package", "meter", "--profile", "image"]);
    cargo.stdin(Stdio::null());
    cargo.stdout(File::create(stage.stand.path(OUTPUT))?);
    let name = "the meter, which needs Pollux's checkout,";
    let mut meter = stage
        .stand
        .group
        .spawn_redirected(name, "meter.log", &mut cargo)?;
    let outcome = meter.finish(|| Ok(()));

    let output = fs::read_to_string(stage.stand.path(OUTPUT))?;
    for (name, value) in output.lines().filter_map(figure) {
        figures.add(name, Racer::Pollux, value);
    }
    // It also fails when a figure that it has printed is over its limit.
    if output.is_empty() { outcome } else { Ok(()) }
}

fn figure(line: &str) -> Option<(&str, f64)> {
    let (name, value) = line.split_once(' ')?;
    Some((name, value.trim().parse().ok()?))
}
