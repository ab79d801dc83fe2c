//! The firmware's management service, with the tools that operators point at it.

mod browser;
mod monitoring;
mod page;
mod saving;
mod tls;
mod upgrading;

use std::process::Command;

use end_to_end::{Outcome, Running, pollux_binary};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const TOKEN: &str = "s3cret-token-of-tests";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

/// Where the lab forwards the appliance's management port.
fn url(lab: &mut Running) -> String {
    lab.await_output("://127.0.0.1:");
    let output = lab.stdout() + &lab.stderr();
    let url = output.split_whitespace().find(|it| it.contains("://127"));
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
    pollux_with(TOKEN, url, arguments)
}

fn pollux_with(token: &str, url: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(pollux_binary());
    command.args(arguments).args(["--to", url]);
    let outcome = run(command.env("POLLUX_TOKEN", token));
    assert_no_secret(&outcome.to_string());
    outcome
}

/// What a client of the holder of `token` should trust, as PEM.
fn certificate(token: &str) -> String {
    let mut command = Command::new(pollux_binary());
    let outcome = run(command.arg("certificate").env("POLLUX_TOKEN", token));
    outcome.assert_success().stdout.clone()
}

fn get(url: &str) -> String {
    let root = Certificate::from_pem(certificate(TOKEN).as_bytes()).unwrap();
    #[expect(deprecated, reason = "the appliance has no post-quantum group either")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&[root]));
    let tls = tls.unversioned_rustls_crypto_provider(provider.into());
    let config = ureq::Agent::config_builder().tls_config(tls.build());
    let agent = ureq::Agent::from(config.proxy(None).build());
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
