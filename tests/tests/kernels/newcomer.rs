//! Follows `docs/crates/boot.md` outside the workspace, with `boot` and `erdma` as they are packaged.

use std::fs;
use std::path::Path;
use std::process::Command;

use end_to_end::Pollux;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const GUIDE: &str = include_str!("../../../docs/crates/boot.md");
const CRATES: [&str; 2] = ["boot", "erdma"];
const LINES_ON_A_SCREEN: usize = 40;

/// The code block that follows the guide's line "`name`:".
fn listing(name: &str) -> &'static str {
    let (_, rest) = GUIDE.split_once(&format!("\n`{name}`:\n\n```")).unwrap();
    let (_language, rest) = rest.split_once('\n').unwrap();
    rest.split_once("```").unwrap().0
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}:\n{complaints}");
}

fn cargo(folder: &Path, arguments: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(folder).args(arguments.split(' '));
    cargo
}

/// Unpacks the packages in `folder`, and gives the manifest section that stands in for a registry.
fn unpack_crates(folder: &Path) -> String {
    let arguments = "package --allow-dirty --no-verify --exclude-lockfile -p boot -p erdma";
    run(cargo(Path::new(WORKSPACE), arguments)
        .arg("--target-dir")
        .arg(folder));
    let patches = CRATES.map(|name| {
        let package = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let archive = format!("package/{package}.crate");
        run(Command::new("tar")
            .current_dir(folder)
            .args(["-xf", &archive]));
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            assert!(folder.join(&package).join(licence).is_file());
        }
        format!("{name}.path = \"../{package}\"\n")
    });
    format!("\n[patch.crates-io]\n{}", patches.concat())
}

#[test]
fn the_guide_shows_the_hello_kernel_and_it_fits_on_a_screen() {
    let source = include_str!("../../kernels/src/bin/hello.rs");
    assert_eq!(listing("src/main.rs"), source);
    assert!(source.lines().count() <= LINES_ON_A_SCREEN);
}

#[test]
fn the_guide_s_kernel_builds_from_the_packages_and_runs() {
    let folder = end_to_end::tempdir().unwrap();
    let patches = unpack_crates(folder.path());
    let project = folder.path().join("hello");
    fs::create_dir_all(project.join("src")).unwrap();
    for name in ["build.rs", "src/main.rs"] {
        fs::write(project.join(name), listing(name)).unwrap();
    }
    fs::write(
        project.join("Cargo.toml"),
        listing("Cargo.toml").to_owned() + &patches,
    )
    .unwrap();
    // Someone else's new release must not fail this test.
    fs::copy(
        Path::new(WORKSPACE).join("Cargo.lock"),
        project.join("Cargo.lock"),
    )
    .unwrap();

    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("newcomer");
    run(cargo(&project, "build --release --target-dir").arg(&target));
    let elf = target.join("release/hello");
    let outcome = Pollux::new("run-kernel")
        .arg(&elf)
        .arg("--peer")
        .arg(&elf)
        .run();
    outcome
        .assert_success()
        .assert_printed("192.0.2.1 says hello")
        .assert_printed("192.0.2.10 says hello");
}
