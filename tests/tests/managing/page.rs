//! The status page in Chromium, and the metrics in promtool, while a Linux host does I/O.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use end_to_end::{Pollux, Running, TempDir, tempdir, test_tool, wait_until};
use serde_json::json;

use crate::browser::Browser;
use crate::monitoring::assert_has_all_that_is_queried;
use crate::{KEY, TOKEN, assert_no_secret, certificate, get, pollux, run, url};

const HOST: &str = "<img/src=x/onerror=alert(1)>\"&amp;\u{202e}";
const SUBSYSTEM: &str = "</td><script>alert(2)</script>\"}\\n";
/// Of the drive that is not exported.
const SERIAL: &str = "<b>\"x\\</b>";

fn start(host: &str, subsystem: &str, serial: &str) -> (Running, TempDir) {
    let share = tempdir().unwrap();
    let path = |name| share.path().join(name);
    for (name, text) in [("host", host), ("subsystem", subsystem), ("key", KEY)] {
        fs::write(path(name), text).unwrap();
    }
    let config = format!(
        "network.address = '192.0.2.10/24'
        management.token = '{TOKEN}'
        host = [{{ nqn = 'nqn.2026-12.example.pollux:host', key = '{KEY}' }}]
        [[subsystem]]
        nqn = 'nqn.2026-12.example:storage'
        allowed_hosts = ['nqn.2026-12.example.pollux:host']
        namespace = [{{ id = 1, drive = 'S4EWNX0R123456' }}, {{ id = 2, ram = '64MiB' }}]
        [[subsystem]]
        nqn = '{subsystem}'
        allow_any_host = true
        namespace = [{{ id = 1, ram = '16MiB', max_iops = 5000 }}]"
    );
    fs::write(path("config.toml"), &config).unwrap();
    let mut lab = Pollux::new("host").config(&config).share(share.path());
    for (name, serial) in [("used", "S4EWNX0R123456"), ("spare", serial)] {
        File::create(path(name)).unwrap().set_len(1 << 30).unwrap();
        let drive = format!("{},serial={serial}", path(name).display());
        lab = lab.args(["--drive", &drive]);
    }
    let lab = lab
        .args(["--cores", "1"])
        .script("managing/load.sh")
        .start();
    (lab, share)
}

#[test]
fn the_page_the_metrics_and_the_command_show_live_figures_and_keep_names_as_text() {
    let mut browser = Browser::start(&certificate(TOKEN));
    let (mut lab, share) = start(HOST, SUBSYSTEM, SERIAL);
    let url = url(&mut lab);
    // These run while Linux boots.
    log_in(&mut browser, &url);
    follow_a_change(&mut browser, &url, &share.path().join("config.toml"));
    lint(&get(&format!("{url}metrics")), &share);
    browser.evaluate("sessionStorage.clear()");
    browser.open("about:blank");

    lab.await_output("I/O runs");
    browser.set_width(1100);
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for_text("#standing", "live");
    assert_eq!(browser.evaluate("location.href"), json!(url));
    // Each of the six lines has left the floor of its graph.
    browser.wait_until(
        "[...document.querySelectorAll('polyline')]
            .filter((line) => line.points.length > 2 && [...line.points].some((it) => it.y < 100))
            .length == 6",
    );
    let shown_host = HOST.replace('\u{202e}', "\\u{202e}");
    browser.wait_for_text("#hosts", &shown_host);
    browser.wait_for_text("#hosts .good", "key");
    browser.wait_for_text("#namespaces", SUBSYSTEM);
    browser.wait_for_text("#drives", &format!("{SERIAL}\t1\t1 GiB\tnot exported"));
    browser.wait_for_text("#log", "<img/src=x");
    let injected = "document.querySelectorAll('main :is(img, script, b)').length";
    assert_eq!(browser.evaluate(injected), 0);
    assert_no_secret(&browser.evaluate("document.body.innerHTML").to_string());
    let status = pollux(&url, &["status"]);
    status.assert_printed(&shown_host).assert_printed(SERIAL);
    let metrics = get(&format!("{url}metrics"));
    lint(&metrics, &share);
    check_values(&metrics);
    assert_has_all_that_is_queried(&url);

    fs::write(share.path().join("done"), "").unwrap();
    lab.finish().assert_success();
    browser.wait_for_text("#standing", "no answer");
    assert_kept_to_itself(&browser, &url);
}

#[test]
#[ignore = "it writes the manual's picture"]
fn draw_the_picture() {
    let mut browser = Browser::start(&certificate(TOKEN));
    let (host, subsystem) = (
        "nqn.2026-12.example.host:web1",
        "nqn.2026-12.example:scratch",
    );
    let (mut lab, share) = start(host, subsystem, "S4EWNX0R654321");
    let url = url(&mut lab);
    lab.await_output("I/O runs");
    browser.set_width(1100);
    browser.open(&format!("{url}#token={TOKEN}"));
    browser.wait_for_text("#hosts", host);
    browser.wait_until("document.querySelector('polyline').points.length > 15");
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/guide/status-page.webp"
    );
    fs::write(path, browser.picture()).unwrap();
    fs::write(share.path().join("done"), "").unwrap();
    lab.finish().assert_success();
}

fn log_in(browser: &mut Browser, url: &str) {
    wait_until("the appliance answers", || {
        pollux(url, &["status"]).status.success()
    });
    assert_eq!(browser.open(url), json!(null));
    browser.wait_until("document.activeElement.id == 'token'");
    browser.enter("wrong");
    browser.wait_for_text("#refusal", "refuses this token");
    browser.enter(TOKEN);
    browser.wait_for_text("#namespaces", "64 MiB");
    browser.set_width(400);
    browser.wait_until("innerWidth == 400 && document.documentElement.scrollWidth <= 400");
}

fn follow_a_change(browser: &mut Browser, url: &str, config: &Path) {
    let changed = config.with_extension("new");
    let read_back = get(&format!("{url}api/v1/config"));
    fs::write(&changed, read_back.replace("5000", "7000")).unwrap();
    let applied = pollux(url, &["apply", changed.to_str().unwrap(), "--no-save"]);
    applied
        .assert_success()
        .assert_printed("max_iops = 7000 (was 5000)");
    assert!(applied.stderr.contains("NOT SAVED"), "{applied}");
    browser.wait_for_text("#namespaces", "7k/s");
    browser.wait_for_text("#notices", "unsaved");
    pollux(url, &["status"]).assert_printed("UNSAVED");
    assert_eq!(value(&get(&format!("{url}metrics")), "config_unsaved"), 1.0);

    pollux(url, &["apply", config.to_str().unwrap()]).assert_success();
    browser.wait_for_text("#figures", "no unsaved changes");
    assert_kept_to_itself(browser, url);
}

fn assert_kept_to_itself(browser: &Browser, url: &str) {
    let requests = browser.events("Network.requestWillBeSent");
    assert!(requests.len() > 4);
    for request in requests {
        let address = request["request"]["url"].as_str().unwrap();
        assert!(address.starts_with(url) || address == "data:,", "{address}");
        assert_no_secret(address);
    }
    let exceptions = browser.events("Runtime.exceptionThrown");
    assert!(exceptions.is_empty(), "{exceptions:?}");
}

fn lint(metrics: &str, folder: &TempDir) {
    let file = folder.path().join("metrics");
    fs::write(&file, metrics).unwrap();
    let mut promtool = Command::new(test_tool("promtool"));
    promtool.args(["check", "metrics"]);
    run(promtool.stdin(File::open(file).unwrap())).assert_success();

    let manual = include_str!("../../../docs/guide/monitoring.md");
    for line in metrics.lines() {
        if let Some((name, _)) = line
            .strip_prefix("# TYPE pollux_")
            .and_then(|it| it.split_once(' '))
        {
            assert!(
                manual.contains(&format!("`{name}`")),
                "the manual lacks {name}"
            );
        }
    }
    let size = r#"namespace_size_bytes{subsystem="</td><script>alert(2)</script>\"}\\n",nsid="1"}"#;
    assert_eq!(value(metrics, size), f64::from(16 << 20));
    assert_eq!(
        value(metrics, r#"drive_healthy{drive="2",serial="<b>\"x\\</b>"}"#),
        1.0
    );
}

fn check_values(metrics: &str) {
    let reads = r#"{subsystem="nqn.2026-12.example:storage",nsid="1",operation="read"}"#;
    for name in ["operations_total", "bytes_total", "latency_seconds_sum"] {
        assert!(
            value(metrics, &format!("namespace_{name}{reads}")) > 0.0,
            "{name}"
        );
    }
    assert_eq!(value(metrics, "controllers"), 2.0);
}

fn value(metrics: &str, sample: &str) -> f64 {
    let start = format!("pollux_{sample} ");
    let found = metrics.lines().find_map(|line| line.strip_prefix(&start));
    let found = found.unwrap_or_else(|| panic!("no {sample} in\n{metrics}"));
    found.parse().unwrap()
}
