//! Follows a change that zeroes new space, which may take longer than any request.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use runner::note;
use serde_json::Value;

use super::client::{Client, Terms};
use super::report;

const PERIOD: Duration = Duration::from_secs(2);

/// Shows the progress until `request` returns.
pub(super) fn while_zeroing<T>(client: &Client, request: impl FnOnce() -> T) -> T {
    let (running, ended) = channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                // The request itself reports a failure.
                let _ = look(client);
            }
        });
        let _running = running;
        request()
    })
}

/// Shows the progress, and gives the status of the configuration.
fn look(client: &Client) -> Result<Value> {
    let configuration = client.get("status")?.1["configuration"].take();
    report::zeroing(&configuration).inspect(|it| note(it));
    Ok(configuration)
}

/// Waits for a change that has outlasted its request, and completes the dry run's `reply`. `None`
/// if the change waits for something else than zeroing, which may never end.
pub(super) fn await_end(
    client: &Client,
    file: &[u8],
    terms: Terms<'_>,
    mut reply: Value,
) -> Result<Option<Value>> {
    let mut idle_looks = 0;
    let configuration = loop {
        let configuration = look(client)?;
        idle_looks += usize::from(report::zeroing(&configuration).is_none());
        match configuration["changing"] == true {
            true if idle_looks > 5 => return Ok(None),
            true => thread::sleep(PERIOD),
            false => break configuration,
        }
    };
    let again = Terms {
        dry_run: true,
        if_match: None,
        ..terms
    };
    if !report::items(&client.apply(file, again)?["changes"]).is_empty() {
        bail!("the change has failed: `pollux logs` says why");
    }
    reply["applied"] = true.into();
    for key in ["etag", "unsaved", "awaiting_restart"] {
        reply[key] = configuration[key].clone();
    }
    Ok(Some(reply))
}
