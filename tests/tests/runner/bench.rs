//! The benchmark runs to its end. No rate is judged here.

use std::fs;

use end_to_end::{Pollux, tempdir};
use serde_json::Value;

#[test]
fn every_native_workload_gives_a_figure_for_both_targets() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("bench.json");
    let bench = Pollux::new("bench").args(["--quick", "--rounds", "1"]);
    let bench = bench.args(["--only", "read,write,large,mixed,drive,tcp", "--json"]);
    bench.arg(&file).run().assert_success();
    let figures: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    for name in [
        "mixed_4k_iops",
        "keyed_read_4k_iops",
        "drive_write_4k_iops",
        "tcp_read_4k_iops",
        "tcp_contended_read_4k_latency_us",
    ] {
        let has = |key| figures[name][key].as_f64().is_some_and(|it| it > 0.0);
        assert!(has("pollux") && has("peer"), "{name}: {figures}");
    }
    assert!(file.with_extension("svg").exists());
}

#[test]
fn a_folder_without_spdk_is_refused_at_once() {
    let outcome = Pollux::new("bench").args(["--spdk", "/"]).run();
    outcome.assert_failure("in which you have built SPDK");
}
