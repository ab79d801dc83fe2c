//! `pollux apply` and `pollux status`: the management API from a terminal.

mod client;
mod report;
mod token;

use std::fmt::Write as _;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::cli::{Apply, Remote};
use crate::note;
use client::Client;
use report::{items, text};
use token::Access;

pub(crate) fn apply(flags: &Apply) -> Result<ExitCode> {
    let (file, own) = crate::plan::read_file(&flags.file, |bytes| {
        let access = Access::in_config(&bytes)?;
        Ok((bytes, access))
    })?;
    let client = Client::new(&flags.remote.to, Access::choose(&flags.remote, own)?)?;
    let reply = client.apply(&file, flags.dry_run, flags.force)?;
    let changes = difference(&reply);
    print(&changes)?;
    if reply.get("error").is_some() {
        let line = reply["line"].as_u64().map(|line| format!("line {line}: "));
        let refusal = anyhow!("{}{}", line.unwrap_or_default(), client::complaint(&reply));
        let refusal = refusal.context(flags.file.to_string_lossy().escape_debug().to_string());
        return Err(match reply["error"].as_str() {
            Some("unfinished") => refusal,
            _ => refusal.context("nothing has changed"),
        });
    }

    let is_unsaved = reply["unsaved"] == true;
    note(match (flags.dry_run, changes.is_empty(), is_unsaved) {
        (_, true, _) => "the appliance has this configuration already",
        (true, ..) => "this was a dry run: nothing has changed",
        (_, _, true) => "applied",
        (_, _, false) if reply["cannot_save"].is_null() => "applied and saved",
        _ => "applied; it is what the appliance boots with",
    });
    for part in items(&reply["awaiting_restart"]) {
        note(format_args!(
            "[{}] takes effect at the next restart",
            text(part)
        ));
    }
    match &reply["cannot_save"] {
        Value::Null => {}
        why if flags.dry_run && !changes.is_empty() => {
            note(format_args!("it would not be saved: {}", text(why)))
        }
        why if is_unsaved => note(format_args!(
            "NOT SAVED, so a restart undoes it: {}",
            text(why)
        )),
        _ => {}
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn status(remote: &Remote, as_json: bool) -> Result<ExitCode> {
    let client = Client::new(&remote.to, Access::choose(remote, Access::default())?)?;
    let (json, status) = client.status()?;
    print(&if as_json { json } else { report::of(&status) })?;
    Ok(ExitCode::SUCCESS)
}

fn difference(reply: &Value) -> String {
    let mut lines = String::new();
    for change in items(&reply["changes"]) {
        let sign = match change["action"].as_str() {
            Some("add") => '+',
            Some("remove") => '-',
            _ => '~',
        };
        let (what, details) = (text(&change["what"]), text(&change["details"]));
        let colon = if details.is_empty() { "" } else { ": " };
        let _ = writeln!(lines, "{sign} {what}{colon}{details}");
    }
    if let Some(count @ 1..) = reply["more_changes"].as_u64() {
        let _ = writeln!(lines, "and {count} more");
    }
    lines
}

/// A reader that has seen enough, as `head` has, is no failure.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot print the appliance's reply"),
    }
}
