//! What `pollux` does without starting a machine.

use std::fs;

use end_to_end::{Pollux, tempdir};

const STATIC: &str = "network.address = '192.0.2.10/24'";

#[test]
fn check_prints_a_canonical_form_or_the_line_at_fault() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("my.toml");
    let check = |text: &str| {
        fs::write(&file, text).unwrap();
        Pollux::new("check").arg(&file).run()
    };
    let outcome = check("\u{feff}[pool]\r\nmax = '64 mib'\r\n");
    outcome.assert_success().assert_printed("max = \"64MiB\"");
    assert_eq!(
        check(&outcome.stdout).assert_success().stdout,
        outcome.stdout
    );
    check("\n[pol]")
        .assert_status(1)
        .assert_failure("my.toml: line 2: ");
}

#[test]
fn import_asks_for_serial_numbers_and_then_prints_a_valid_file() {
    let saved = concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/import/sample.json");
    let import = || Pollux::new("import").arg(saved);
    import().run().assert_failure("--map /dev/nvme0n1=SERIAL");
    let imported = import().args(["--map", "/dev/nvme0n1=S4EW"]).run();

    let folder = tempdir().unwrap();
    let file = folder.path().join("imported.toml");
    fs::write(&file, &imported.assert_success().stdout).unwrap();
    Pollux::new("check")
        .arg(&file)
        .run()
        .assert_success()
        .assert_printed("drive = \"S4EW\"");
}

#[test]
fn bad_flags_are_refused_before_the_lab_is_set_up() {
    let folder = tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    fs::write(path("empty"), "").unwrap();
    fs::write(path("drive"), [0; 512]).unwrap();
    fs::write(path("odd"), [0; 513]).unwrap();
    let up = || Pollux::new("up");
    let linux = || up().args(["--target", "linux"]);
    let image = || Pollux::new("image").arg("--out");

    for (pollux, complaint) in [
        (
            up().args(["--config", &path("absent")]),
            "cannot read the configuration",
        ),
        (up().args(["--config", "/dev/zero"]), "/dev/zero: "),
        (up().config("[netwrok]"), "config0.toml: line 1: "),
        (
            up().config(STATIC).config(STATIC),
            "both have the address 192.0.2.10",
        ),
        (
            up().config("network.address = '192.0.2.1/24'"),
            "and the Linux host both",
        ),
        (up().args(["--drive", &path("absent")]), "truncate -s"),
        (up().args(["--drive", &path("empty")]), "is empty"),
        (up().args(["--drive", &path("odd")]), "truncate -s %512"),
        (
            up().args(["--drive", &path("drive,appliance=1")]),
            "one --config for each",
        ),
        (up().args(["--memory", "512"]), "such as 512MiB"),
        (up().args(["--cores", "0"]), "--cores"),
        (linux().config("network.address = 'dhcp'"), "no DHCP client"),
        (linux().args(["--boot", "uefi"]), "leave out --boot"),
        (
            Pollux::new("host").args(["--script", &path("absent")]),
            "cannot read the script",
        ),
        (
            Pollux::new("host").share(path("empty")),
            "cannot share the folder",
        ),
        (
            Pollux::new("run-kernel").arg(path("empty")),
            "not an ELF file",
        ),
        (image().arg(folder.path()), "not a regular file"),
        (image().arg(path("absent/image")), "cannot write"),
        (
            image().args([&path("empty"), "--config", &path("empty")]),
            "the configuration itself",
        ),
    ] {
        let outcome = pollux.env("POLLUX_CACHE", path("cache")).run();
        assert!(outcome.assert_failure(complaint).stdout.is_empty());
        assert!(!folder.path().join("cache").exists(), "{outcome}");
    }
}

#[test]
fn the_help_lists_the_commands_of_the_lab_apart() {
    let help = Pollux::new("--help").run().stdout;
    let part = |name: &str| {
        help.split("\n\n")
            .position(|it| it.contains(&format!("  {name} ")))
    };
    assert!(
        part("apply").is_some() && part("apply") == part("upgrade"),
        "{help}"
    );
    assert!(
        part("bench") > part("apply") && part("bench") == part("up"),
        "{help}"
    );
}
