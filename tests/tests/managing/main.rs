//! The firmware's management service, with the tools that operators point at it.

mod browser;
mod page;
mod saving;

use std::process::Command;

use end_to_end::{Outcome, Running, pollux_binary};

const TOKEN: &str = "s3cret-token-of-tests";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

/// Where the lab forwards the appliance's management port.
fn url(lab: &mut Running) -> String {
    lab.await_output("http://127.0.0.1:");
    let output = lab.stdout() + &lab.stderr();
    let url = output.split_whitespace().find(|it| it.starts_with("http:"));
    url.unwrap().into()
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    Outcome {
        status: output.status,
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Runs `pollux` beside the lab, so it must not wait for the lab's turn.
fn pollux(url: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(pollux_binary());
    command.args(arguments).args(["--to", url]);
    let outcome = run(command.env("POLLUX_TOKEN", TOKEN));
    assert_no_secret(&outcome.to_string());
    outcome
}

fn get(url: &str) -> String {
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let request = agent
        .get(url)
        .header("Authorization", format!("Bearer {TOKEN}"));
    let body = request.call().unwrap().body_mut().read_to_string().unwrap();
    assert_no_secret(&body);
    body
}

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(
        !text.contains(TOKEN) && !text.contains(&KEY[10..20]),
        "{text}"
    );
}
