//! An appliance's status, as tables.

use kernel::config::Size;
use serde_json::Value;

const LOG_LINES: usize = 10;
const UNSAVED: &str = "UNSAVED changes, which a restart undoes";
const FELL_BACK: &str =
    "the chosen firmware FAILED its trial or did not load, so an earlier one runs";
const NOTHING_SERVED: &str =
    "the saved configuration cannot be read, so NOTHING IS SERVED: apply it again";

pub(super) fn of(status: &Value) -> String {
    let mut lines = summary(status);
    lines.extend(table(
        "Hosts",
        [
            "NQN",
            "ADDRESS",
            "SUBSYSTEM",
            "CONTROLLER",
            "QUEUES",
            "AUTHENTICATED",
        ],
        &status["hosts"],
        |host| {
            [
                "nqn",
                "address",
                "subsystem",
                "controller",
                "io_queues",
                "authenticated",
            ]
            .map(|key| text(&host[key]))
        },
    ));
    lines.extend(table(
        "Totals of each host",
        [
            "NQN",
            "READS",
            "WRITES",
            "ERRORS",
            "REFUSALS",
            "FAILED AUTHENTICATIONS",
        ],
        &status["host_totals"],
        |it| {
            [
                "nqn",
                "reads",
                "writes",
                "errors",
                "refusals",
                "failed_authentications",
            ]
            .map(|key| text(&it[key]))
        },
    ));
    lines.extend(table(
        "Namespaces",
        [
            "SUBSYSTEM",
            "ID",
            "ON",
            "SIZE",
            "READS",
            "WRITES",
            "ERRORS",
            "STATE",
        ],
        &status["namespaces"],
        |it| {
            let [subsystem, id, reads, writes, errors] =
                ["subsystem", "id", "reads", "writes", "errors"].map(|key| text(&it[key]));
            let on = match ["drive", "partition", "volume"].map(|key| &it[key]) {
                [Value::Null, _, Value::Null] => "RAM".into(),
                [Value::Null, _, volume] => format!("volume {}", text(volume)),
                [serial, Value::Null, _] => format!("drive {}", text(serial)),
                [serial, it, _] => format!("drive {}, partition {}", text(serial), text(it)),
            };
            [
                subsystem,
                id,
                on,
                size(&it["bytes"]),
                reads,
                writes,
                errors,
                state(it),
            ]
        },
    ));
    lines.extend(reservations(items(&status["namespaces"])));
    lines.extend(table(
        "Drives",
        [
            "SERIAL",
            "NAMESPACE",
            "SIZE",
            "USE",
            "HEALTH",
            "TEMPERATURE",
            "WEAR",
            "DESCRIPTION",
        ],
        &status["drives"],
        |drive| {
            let usage = match (drive["exported"] == true, drive["boot_medium"] == true) {
                (true, _) => "exported",
                (_, true) => "store",
                _ => "not exported",
            };
            let [serial, namespace, health, description] =
                ["serial", "namespace", "health", "description"].map(|key| text(&drive[key]));
            [
                serial,
                namespace,
                size(&drive["bytes"]),
                usage.into(),
                health,
                (drive["temperature_kelvins"].as_i64())
                    .map_or("-".into(), |it| format!("{} C", it - 273)),
                (drive["used_percent"].as_u64()).map_or("-".into(), |it| format!("{it}%")),
                description,
            ]
        },
    ));
    lines.extend(super::crash::lines(&status["boot"]["last_crash"]));
    lines.push("\nRecent log".into());
    let log = items(&status["log"]);
    let recent = &log[log.len().saturating_sub(LOG_LINES)..];
    lines.extend(recent.iter().map(|line| format!("  {}", log_line(line))));
    lines.join("\n") + "\n"
}

pub(super) fn of_volumes(groups: &Value) -> String {
    let mut lines = table(
        "Groups",
        ["NAME", "SIZE", "FREE", "PROBLEM"],
        groups,
        |it| {
            [
                text(&it["name"]),
                size(&it["bytes"]),
                size(&it["free_bytes"]),
                text(&it["problem"]),
            ]
        },
    );
    for group in items(groups) {
        let title = format!("Volumes of {}", text(&group["name"]));
        lines.extend(table(
            &title,
            ["NAME", "SIZE", "USE"],
            &group["volumes"],
            |it| {
                let usage = match (&it["problem"], &it["id"]) {
                    (Value::Null, Value::Null) => "not exported".into(),
                    (Value::Null, id) => format!("namespace {id} of {}", text(&it["subsystem"])),
                    (problem, _) => format!("left out: {}", text(problem)),
                };
                [text(&it["name"]), size(&it["bytes"]), usage]
            },
        ));
    }
    lines.join("\n").trim_start().to_owned() + "\n"
}

pub(super) fn zeroing(configuration: &Value) -> Option<String> {
    let [done, all] = ["zeroed_bytes", "bytes_to_zero"].map(|key| &configuration[key]);
    (!all.is_null()).then(|| format!("zeroing new space: {} of {}", size(done), size(all)))
}

pub(super) fn log_line(line: &Value) -> String {
    let level = match text(&line["level"]) {
        level if level == "info" => String::new(),
        level => level + ": ",
    };
    let seconds = line["seconds"].as_f64().unwrap_or(0.0);
    let time = (line["time"].is_string()).then(|| text(&line["time"]) + " ");
    format!(
        "{}[{seconds:12.6}] {level}{}",
        time.unwrap_or_default(),
        text(&line["text"])
    )
}

/// What an operator should see to, a line each.
pub(super) fn problems(status: &Value) -> Vec<String> {
    let config = &status["configuration"];
    let mut lines = Vec::new();
    if config["booted_from"] == "rescue" && items(&status["subsystems"]).is_empty() {
        lines.push(NOTHING_SERVED.into());
    }
    if config["unsaved"] == true && config["changing"] == false {
        lines.push(UNSAVED.into());
    }
    if status["boot"]["fell_back"] == true {
        lines.push(FELL_BACK.into());
    }
    let unserved = (items(&status["namespaces"]).iter()).filter(|it| it["served"] == false);
    lines.extend(unserved.map(|it| {
        let (id, subsystem) = (text(&it["id"]), text(&it["subsystem"]));
        format!("namespace {id} of {subsystem} is {}", state(it))
    }));
    let sick = (items(&status["drives"]).iter()).filter(|it| it["health"] != "healthy");
    lines
        .extend(sick.map(|it| format!("drive {} is {}", text(&it["serial"]), text(&it["health"]))));
    lines.dedup();
    lines
}

fn summary(status: &Value) -> Vec<String> {
    let seconds = status["uptime_seconds"].as_f64().unwrap_or(0.0) as u64;
    let (hours, minutes, seconds) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let (version, address) = (text(&status["version"]), text(&status["address"]));
    let config = &status["configuration"];
    let standing = match config["booted_from"].as_str() {
        _ if config["changing"] == true => "a change is under way",
        _ if config["unsaved"] == true => UNSAVED,
        Some("rescue") => "saved; the one before could not be read at the boot",
        _ => "as it will be after a restart",
    };
    let standing = match items(&status["subsystems"]) {
        [] if config["booted_from"] == "rescue" => NOTHING_SERVED,
        _ => standing,
    };
    let mut lines = vec![
        format!("Pollux {version} at {address}, up {hours}:{minutes:02}:{seconds:02}"),
        format!("Configuration: {standing}"),
        format!("  its ETag is {}", text(&config["etag"])),
    ];
    lines.extend(zeroing(config).map(|it| format!("  {it}")));
    if !config["cannot_save"].is_null() {
        lines.push(format!(
            "  changes cannot be saved: {}",
            text(&config["cannot_save"])
        ));
    }
    let waiting = items(&config["awaiting_restart"]).iter();
    lines
        .extend(waiting.map(|part| format!("  [{}] takes effect at the next restart", text(part))));
    let boot = &status["boot"];
    let [time, cause, slot] = ["time", "cause", "slot"].map(|key| text(&boot[key]));
    let source = if status["has_ntp_time"] == true {
        "NTP"
    } else {
        "its own clock"
    };
    lines.push(format!(
        "Boot: at {time} by {source}; cause {cause}; slot {slot}"
    ));
    lines.extend((boot["on_trial"] == true).then(|| "  this firmware is on trial".into()));
    lines.extend((boot["fell_back"] == true).then(|| format!("  {FELL_BACK}")));
    let [free, pool, most] = ["/memory/free_bytes", "/pool/bytes", "/pool/max_bytes"]
        .map(|path| size(status.pointer(path).unwrap_or(&Value::Null)));
    lines.push(format!(
        "Memory: {free} free; the pool has {pool} of at most {most}"
    ));
    lines
}

/// The namespaces that have registrants, and then each reason why some can have none.
fn reservations(namespaces: &[Value]) -> Vec<String> {
    let is_used = |it: &&Value| it["reservations"]["registrants"].as_u64() > Some(0);
    let mut lines = table(
        "Reservations",
        [
            "SUBSYSTEM",
            "ID",
            "TYPE",
            "HOLDER",
            "REGISTRANTS",
            "PERSISTENT",
        ],
        &namespaces.iter().filter(is_used).cloned().collect(),
        |it| {
            let [kind, holder, registrants, persistent] =
                ["type", "holder", "registrants", "persistent"]
                    .map(|key| text(&it["reservations"][key]));
            [
                text(&it["subsystem"]),
                text(&it["id"]),
                kind,
                holder,
                registrants,
                persistent,
            ]
        },
    );
    let mut problems = std::collections::BTreeMap::<_, Vec<_>>::new();
    for it in namespaces {
        if let problem @ Value::String(_) = &it["reservations"]["problem"] {
            problems.entry(text(problem)).or_default().push(it);
        }
    }
    lines.extend(problems.iter().map(|(problem, all)| {
        let (id, subsystem) = (text(&all[0]["id"]), text(&all[0]["subsystem"]));
        match all.len() - 1 {
            0 => format!("  namespace {id} of {subsystem}: {problem}"),
            more => format!("  namespace {id} of {subsystem}, and {more} more: {problem}"),
        }
    }));
    lines
}

fn state(namespace: &Value) -> String {
    if namespace["served"] == false {
        return format!("NOT SERVED: {}", text(&namespace["problem"]));
    }
    let mut words = vec![text(&namespace["ana_state"])];
    words.extend((namespace["read_only"] == true).then(|| "read-only".into()));
    words.extend((namespace["write_back"] == true).then(|| "write-back".into()));
    words.extend(
        namespace["max_iops"]
            .as_u64()
            .map(|most| format!("at most {most} IOPS")),
    );
    words.extend(
        namespace["max_bandwidth"]
            .as_u64()
            .map(|most| format!("at most {}/s", Size(most))),
    );
    words.join(", ")
}

fn table<const N: usize>(
    title: &str,
    headings: [&str; N],
    list: &Value,
    cells: impl Fn(&Value) -> [String; N],
) -> Vec<String> {
    if items(list).is_empty() {
        return vec![format!("\n{title}: none")];
    }
    let mut rows = vec![headings.map(String::from)];
    rows.extend(items(list).iter().map(cells));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    // A format's width must fit 16 bits.
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0).min(256));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("  {cell:width$}"));
        cells.collect::<String>().trim_end().to_owned()
    };
    [format!("\n{title}")]
        .into_iter()
        .chain(rows.iter().map(line))
        .collect()
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A value as one line of plain text. Hosts choose their own names, so none may steer a terminal.
pub(super) fn text(value: &Value) -> String {
    let escape = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    match value {
        Value::String(text) => text.chars().map(escape).collect(),
        Value::Number(number) => number.to_string(),
        Value::Bool(truth) => if *truth { "yes" } else { "no" }.into(),
        _ => "-".into(),
    }
}

fn size(bytes: &Value) -> String {
    let bytes = bytes.as_u64().unwrap_or(0);
    let power = bytes.checked_ilog(1024).unwrap_or(0).min(4);
    let amount = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", amount.trim_end_matches(".0"))
}

#[test]
fn each_kind_of_problem_has_its_line() {
    let status = |config, served, health| {
        let namespaces = [serde_json::json!({"id": 1, "subsystem": "a", "served": served})];
        let drives = [serde_json::json!({"serial": "D", "health": health})];
        serde_json::json!({"configuration": config, "namespaces": namespaces, "drives": drives})
    };
    let well = serde_json::json!({"unsaved": false, "changing": false, "booted_from": "saved"});
    assert_eq!(problems(&status(well, true, "healthy")), [""; 0]);
    let ill = serde_json::json!({"unsaved": true, "changing": false, "booted_from": "rescue"});
    let unserved = "namespace 1 of a is NOT SERVED: -";
    assert_eq!(
        problems(&status(ill, false, "failed")),
        [NOTHING_SERVED, UNSAVED, unserved, "drive D is failed"]
    );
}

#[test]
fn a_name_cannot_steer_the_terminal() {
    let name = "größe\n\u{1b}[2J\u{202e}\"";
    let report = of(&serde_json::json!({"hosts": [{"nqn": name}], "log": [{"text": name}]}));
    assert_eq!(
        report.matches("größe\\n\\u{1b}[2J\\u{202e}\"").count(),
        2,
        "{report}"
    );
}
