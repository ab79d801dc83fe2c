//! What a user sees: a stock Linux host, with fio.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Racer;
use super::Stage;
use super::figures::Figures;
use super::stand::{DRIVE_NAMESPACE, RAM_NAMESPACE};
use crate::lab::Lab;
use crate::plan::Host;

const SCRIPT: &str = include_str!("../../guest/bench.sh");
/// Where the script leaves fio's report, in the shared folder.
const REPORT: &str = "fio.json";

pub(super) fn run(stage: &Stage, target: Racer, figures: &mut Figures) -> Result<()> {
    let share = stage.stand.path("share");
    fs::create_dir_all(&share)?;
    let (warm_up, measured) = (stage.timing.warm_up, stage.timing.measured);
    let arguments = format!(
        "set -- {RAM_NAMESPACE} {DRIVE_NAMESPACE} {}ms {}ms /share/{REPORT}\n",
        warm_up.as_millis(),
        measured.as_millis()
    );
    let host = Host {
        script: Some((arguments + SCRIPT).into()),
        share: Some(share.clone()),
    };
    let plan = stage.stand.plan(target, Some(host))?;
    let status = Lab::run(&plan, &|_, _| {}, |lab| lab.run_script())?;
    ensure!(status == 0, "fio's script failed with status {status}");

    let report: Value = serde_json::from_slice(&fs::read(share.join(REPORT))?)?;
    for job in report["jobs"].as_array().context("fio reports no jobs")? {
        let (name, value) = figure(job).context("fio's report lacks a figure")?;
        figures.add(name, target, value);
    }
    Ok(())
}

/// A job is named after its figure, and the name's end says which that is.
fn figure(job: &Value) -> Option<(&str, f64)> {
    let name = job["jobname"].as_str()?;
    let side = &job[if name.contains("write") {
        "write"
    } else {
        "read"
    }];
    let value = if name.ends_with("_iops") {
        side["iops"].as_f64()?
    } else if name.ends_with("_mib_s") {
        side["bw_bytes"].as_f64()? / f64::from(1 << 20)
    } else {
        side["lat_ns"]["percentile"]["50.000000"].as_f64()? / 1e3
    };
    Some((name, value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_job_gives_the_figure_that_it_is_named_after() {
        let value = |name| {
            let latency = json!({"percentile": {"50.000000": 7000}});
            let (read, write) = (
                json!({"iops": 5.0, "lat_ns": latency}),
                json!({"bw_bytes": 3 << 20}),
            );
            let job = json!({"jobname": name, "read": read, "write": write});
            super::figure(&job).map(|(_, value)| value)
        };
        assert_eq!(value("fio_read_4k_iops"), Some(5.0));
        assert_eq!(value("fio_write_128k_mib_s"), Some(3.0));
        assert_eq!(value("fio_read_4k_latency_us"), Some(7.0));
        assert_eq!(value("fio_write_4k_iops"), None);
    }
}
