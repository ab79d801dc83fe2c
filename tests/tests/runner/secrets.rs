//! What `pollux` does with tokens and keys before it reaches any machine.

use std::fs;

use end_to_end::{Pollux, tempdir};

const TOKEN: &str = "s3cret-token-of-tests";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

#[test]
fn check_masks_secrets_unless_it_is_asked_for_them() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("my.toml");
    let host = format!("{{ nqn = 'a', key = '{KEY}', controller_key = '{KEY}' }}");
    fs::write(
        &file,
        format!("management.token = '{TOKEN}'\nhost = [{host}]"),
    )
    .unwrap();

    let masked = Pollux::new("check").arg(&file).run();
    assert_eq!(
        masked
            .assert_success()
            .stdout
            .matches("<unchanged>")
            .count(),
        3
    );
    let all = masked.to_string();
    assert!(all.contains("--show-secrets") && !all.contains("s3cret") && !all.contains("AQEB"));

    let shown = Pollux::new("check").arg(&file).arg("--show-secrets").run();
    shown
        .assert_success()
        .assert_printed(TOKEN)
        .assert_printed(KEY);
}

#[test]
fn no_command_puts_a_short_token_on_a_machine() {
    let folder = tempdir().unwrap();
    let (file, image) = (folder.path().join("my.toml"), folder.path().join("img"));
    fs::write(&file, "[management]\ntoken = '...'").unwrap();
    // It takes no request, so `apply` can fail for the token only before it sends one.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    for pollux in [
        Pollux::new("check"),
        Pollux::new("image")
            .arg("--out")
            .arg(&image)
            .arg("--config"),
        Pollux::new("apply").args(["--to", &address, "--force"]),
    ] {
        let outcome = pollux.arg(&file).run();
        outcome
            .assert_status(1)
            .assert_failure("openssl rand -hex 16");
    }
    assert!(!image.exists());
}
