//! The commands that reach a running appliance: the management API from a terminal.

mod client;
mod crash;
mod logs;
mod progress;
mod report;
mod tls;
mod token;
mod upgrade;

use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, anyhow};
use kernel::config::Token;
use runner::{note, read_file};
use serde_json::Value;

use crate::cli::{Apply, Remote};
use client::{Client, Terms};
pub(crate) use logs::logs;
use report::{items, text};
use token::Access;
pub(crate) use upgrade::{roll_back, upgrade};

/// The exit status for a finding. 1 is a failure to find out, and 2 a mistake in the command line.
const FINDING: u8 = 3;

/// Shows the difference first, and then applies the file only to the configuration that it was
/// compared with.
pub(crate) fn apply(flags: &Apply) -> Result<ExitCode> {
    let (file, own) = read_file(&flags.file, |bytes| {
        let access = Access::in_config(&bytes)?;
        access.token.iter().try_for_each(Token::check_length)?;
        Ok((bytes, access))
    })?;
    let access = Access::choose(flags.remote.token_file.as_deref(), own)?;
    let client = Client::new(&flags.remote.to, access)?;
    let terms = Terms {
        dry_run: true,
        force: flags.force,
        no_save: flags.no_save,
        if_match: flags.if_match.as_deref(),
    };
    let mut reply = client.apply(&file, terms)?;
    if !flags.json {
        print(&difference(&reply))?;
    }
    if !flags.dry_run && reply.get("error").is_none() {
        let terms = Terms {
            dry_run: false,
            if_match: reply["etag"].as_str(),
            ..terms
        };
        let made = progress::while_zeroing(&client, || client.apply(&file, terms))?;
        // The real reply has been given up, so the dry run's stands for it.
        reply = match made["error"] == "unfinished" {
            true => progress::await_end(&client, &file, terms, reply.clone())?.unwrap_or(made),
            false => made,
        };
    }
    if flags.json {
        print(&format!("{reply}\n"))?;
    }
    if reply.get("error").is_some() {
        return Err(refusal(&flags.file, &reply));
    }
    tell_outcome(flags, &reply);
    let differs = !items(&reply["changes"]).is_empty();
    Ok(exit_code(flags.exit_code && differs))
}

fn refusal(file: &Path, reply: &Value) -> Error {
    let line = reply["line"].as_u64().map(|line| format!("line {line}: "));
    let refusal = anyhow!("{}{}", line.unwrap_or_default(), client::complaint(reply));
    let refusal = refusal.context(file.to_string_lossy().escape_debug().to_string());
    match reply["error"].as_str() {
        Some("unfinished" | "save_in_doubt") => refusal,
        _ => refusal.context("nothing has changed"),
    }
}

fn tell_outcome(flags: &Apply, reply: &Value) {
    let is_unsaved = reply["unsaved"] == true;
    let is_same = items(&reply["changes"]).is_empty();
    note(match (flags.dry_run, is_same, is_unsaved) {
        (_, true, _) => "the appliance has this configuration already",
        (true, ..) => "this was a dry run: nothing has changed",
        (_, _, true) => "applied",
        _ if reply["cannot_save"].is_null() && !flags.no_save => "applied and saved",
        _ => "applied; it is what the appliance boots with",
    });
    for part in items(&reply["awaiting_restart"]) {
        note(format_args!(
            "[{}] takes effect at the next restart",
            text(part)
        ));
    }
    if is_unsaved && (is_same || !flags.dry_run) {
        note("NOT SAVED, so a restart undoes it");
    }
}

pub(crate) fn status(remote: &Remote, as_json: bool) -> Result<ExitCode> {
    let (json, status) = connect(remote)?.get("status")?;
    print(&if as_json { json } else { report::of(&status) })?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn check(remote: &Remote) -> Result<ExitCode> {
    let problems = report::problems(&connect(remote)?.get("status")?.1);
    match problems.is_empty() {
        true => note("all is well"),
        false => _ = print(&(problems.join("\n") + "\n"))?,
    }
    Ok(exit_code(!problems.is_empty()))
}

pub(crate) fn volumes(remote: &Remote, deleted: Option<&str>, as_json: bool) -> Result<ExitCode> {
    let client = connect(remote)?;
    let (json, reply) =
        deleted.map_or_else(|| client.get("volumes"), |it| client.delete_volume(it))?;
    deleted.inspect(|it| note(format_args!("{it} is deleted")));
    print(&if as_json {
        json
    } else {
        report::of_volumes(&reply["groups"])
    })?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn config(remote: &Remote) -> Result<ExitCode> {
    let (text, etag) = connect(remote)?.config()?;
    print(&text)?;
    note(format_args!(
        "secrets are masked; `apply --if-match {etag}` puts it back unless it changes meanwhile"
    ));
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn reboot(remote: &Remote) -> Result<ExitCode> {
    connect(remote)?.restart("reboot")?;
    note("the appliance is flushing its drives, and then restarts");
    Ok(ExitCode::SUCCESS)
}

/// It follows from the token alone, so no appliance is asked.
pub(crate) fn certificate(token_file: Option<&Path>) -> Result<ExitCode> {
    let access = Access::choose(token_file, Access::default())?;
    print(&tls::pem(access.token()?))?;
    Ok(ExitCode::SUCCESS)
}

fn connect(remote: &Remote) -> Result<Client> {
    let access = Access::choose(remote.token_file.as_deref(), Access::default())?;
    Client::new(&remote.to, access)
}

fn exit_code(has_finding: bool) -> ExitCode {
    ExitCode::from(if has_finding { FINDING } else { 0 })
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

/// Returns false if the reader has seen enough, as `head` has. That is no failure.
fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result
            .map(|()| true)
            .context("cannot print the appliance's reply"),
    }
}
