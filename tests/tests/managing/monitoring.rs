//! The alert rules and the dashboard that the manual ships.

use std::fs;
use std::process::Command;

use end_to_end::{tempdir, test_tool, wait_until};
use serde_json::{Value, json};

use crate::{get, run};

const ALERTS: &str = include_str!("../../../docs/guide/alerts.yml");
const DASHBOARD: &str = include_str!("../../../docs/guide/dashboard.json");

#[test]
fn each_alert_fires_when_it_should_and_not_before() {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/managing/alerts.yml");
    run(Command::new(test_tool("promtool")).args(["test", "rules", cases])).assert_success();

    let cases = fs::read_to_string(cases).unwrap();
    let manual = include_str!("../../../docs/guide/monitoring.md");
    for (_, name) in ALERTS.lines().filter_map(|it| it.split_once("- alert: ")) {
        assert!(cases.contains(name), "no case fires {name}");
        assert!(manual.contains(name), "the manual lacks {name}");
    }
}

#[test]
fn the_dashboards_queries_are_promql() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rules: Vec<Value> = panels
        .flat_map(|panel| panel["targets"].as_array().unwrap())
        .map(|target| target["expr"].as_str().unwrap())
        .map(|query| query.replace("$__rate_interval", "1m"))
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query:{index}"), "expr": query}))
        .collect();
    let folder = tempdir().unwrap();
    let file = folder.path().join("rules.yml");
    let groups = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    fs::write(&file, groups.to_string()).unwrap();
    let mut promtool = Command::new(test_tool("promtool"));
    run(promtool.args(["check", "rules"]).arg(file)).assert_success();
}

/// A query of a metric that does not exist is valid, and stays silent for ever.
pub fn assert_has_all_that_is_queried(url: &str) {
    let mut metrics = String::new();
    // A reply goes without these if the adapter is slow.
    wait_until("the adapter's counters come", || {
        metrics = get(&format!("{url}metrics"));
        metrics.contains("pollux_adapter_bytes_total")
    });
    for text in [ALERTS, DASHBOARD] {
        let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
        for name in words.filter(|it| it.starts_with("pollux_")) {
            let family = name.trim_end_matches("_bucket");
            assert!(
                metrics.contains(&format!("# TYPE {family} ")),
                "the appliance has no {name}"
            );
        }
    }
}
