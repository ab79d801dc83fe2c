//! Follows `docs/crates/boot.md`: `pollux new`, and then Cargo alone, outside the workspace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use end_to_end::{Outcome, Pollux, TempDir, pollux_binary};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const GUIDE: &str = include_str!("../../../docs/crates/boot.md");
const LINES_ON_A_SCREEN: usize = 40;

/// Tests that fail, each in its own way.
const FAILING_TESTS: &str = r#"
mod failing {
    boot::tests!(a_panic, a_fault, a_fatal_end, an_error_with_text, an_error_without);

    fn a_panic(mut system: boot::System) {
        let fail = || panic!("on purpose");
        system.cores.remove(0).spawn(move || outer(fail)).join();
    }
    fn a_fault(_: boot::System) {
        outer(|| unsafe { core::arch::asm!("ud2") });
    }
    fn outer(fail: fn()) {
        inner(fail);
    }
    fn inner(fail: fn()) {
        fail();
    }
    fn a_fatal_end(_: boot::System) {
        boot::fatal("for good");
    }
    fn an_error_with_text(_: boot::System) -> erdma::Result<()> {
        Err(erdma::Error::Rejected)
    }
    fn an_error_without(_: boot::System) -> Result<(), Option<u8>> {
        Err(Some(7))
    }
}
"#;

struct Project {
    root: PathBuf,
    _folder: TempDir,
}

impl Project {
    fn new(name: &str) -> Self {
        let folder = end_to_end::tempdir().unwrap();
        let root = folder.path().join(name);
        Pollux::new("new").arg(&root).run().assert_success();
        Self {
            root,
            _folder: folder,
        }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.root.join(file)).unwrap()
    }

    fn edit(&self, file: &str, change: impl FnOnce(String) -> String) {
        fs::write(self.root.join(file), change(self.read(file))).unwrap();
    }

    fn cargo(&self, arguments: &str) -> Command {
        let mut cargo = cargo(&self.root, arguments);
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("newcomer");
        cargo.env("CARGO_TARGET_DIR", target);
        cargo.env("CARGO_INCREMENTAL", "0").env_remove("RUSTFLAGS");
        cargo
    }

    /// For a command that ends in the lab.
    fn boot(&self, arguments: &str) -> Outcome {
        Pollux::from(self.cargo(arguments)).run()
    }
}

fn cargo(folder: &Path, arguments: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(folder).args(arguments.split(' '));
    cargo
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    Outcome {
        status: output.status,
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// The code block that follows the guide's line "`name`:".
fn listing(name: &str) -> &'static str {
    let (_, rest) = GUIDE.split_once(&format!("\n`{name}`:\n\n```")).unwrap();
    let (_language, rest) = rest.split_once('\n').unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn the_guide_shows_the_new_kernel_and_it_fits_on_a_screen() {
    let project = Project::new("hello");
    for file in ["src/main.rs", "src/tests.rs", "build.rs"] {
        assert_eq!(listing(file), project.read(file));
    }
    assert!(project.read("src/main.rs").lines().count() <= LINES_ON_A_SCREEN);
}

#[test]
fn a_project_has_the_crates_as_they_are_packaged() {
    let project = Project::new("hello");
    let arguments = "package --allow-dirty --no-verify --exclude-lockfile -p boot -p erdma";
    let mut package = cargo(Path::new(WORKSPACE), arguments);
    run(package.arg("--target-dir").arg(&project.root)).assert_success();
    for name in ["boot", "erdma"] {
        let package = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let script = format!(
            "tar -xf package/{package}.crate; ls {package}/LICENSE-{{APACHE,MIT}}
             diff -r -x 'Cargo.toml*' -x .cargo_vcs_info.json {package} pollux/{name}"
        );
        let mut bash = Command::new("bash");
        run(bash.current_dir(&project.root).args(["-ec", &script])).assert_success();
    }
}

#[test]
fn a_bad_name_is_refused_and_nothing_is_overwritten() {
    let folder = end_to_end::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("empty")).unwrap();
    fs::write(path("file"), "mine").unwrap();
    symlink("nowhere", path("link")).unwrap();
    for (name, complaint) in [
        ("empty", "exists already"),
        ("file", "exists already"),
        ("link", "exists already"),
        ("absent/hello", "must be in a folder that exists"),
        ("1st", "begin with a letter"),
        ("a \"b\"", "letters, digits"),
        ("grüße", "letters, digits"),
        ("empty/..", "cannot name a kernel"),
        (&"a".repeat(65), "at most 64"),
        ("boot", "choose another name"),
        ("deps", "choose another name"),
    ] {
        let outcome = run(Command::new(pollux_binary()).arg("new").arg(path(name)));
        outcome.assert_failure(complaint);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    assert_eq!(fs::read_dir(path("empty")).unwrap().count(), 0);
    assert_eq!(fs::read_to_string(path("file")).unwrap(), "mine");
}

#[test]
fn a_project_calls_an_installed_command_by_its_name() {
    let folder = end_to_end::tempdir().unwrap();
    let mut pollux = Command::new(pollux_binary());
    pollux.env("PATH", pollux_binary().parent().unwrap());
    run(pollux.current_dir(&folder).args(["new", "hello"])).assert_success();
    let config = fs::read_to_string(folder.path().join("hello/.cargo/config.toml")).unwrap();
    assert!(config.contains(r#"runner = ["pollux", "#), "{config}");
}

/// One project serves every step, since its first build takes most of the time.
#[test]
fn a_new_project_runs_and_tests_itself_and_each_mistake_names_its_cure() {
    // The lock file that a project starts with has a package of this name.
    let project = Project::new("kernel");
    let build = run(&mut project.cargo("build --all-targets"));
    assert!(!build.assert_success().stderr.contains("warn"), "{build}");
    (project.boot("run").assert_success())
        .assert_printed("192.0.2.1 says hello")
        .assert_printed("192.0.2.10 says hello");
    (project.boot("test").assert_success())
        .assert_printed("test kernel::tests::another_core_does_the_work ... ok")
        .assert_printed("says hello")
        .assert_printed("test result: 2 passed; 0 failed; 0 filtered out");

    failures_are_explained(&project);
    a_missing_ring_is_named(&project);

    let unwinding = run(project.cargo("check").env("RUSTFLAGS", ""));
    unwinding.assert_failure(r#"a kernel cannot unwind: set `panic = "abort"`"#);
    project.edit("build.rs", |_| "fn main() {}".into());
    run(&mut project.cargo("build")).assert_failure("build_rs_to_pass_DEP_BOOT_LINK");
    fs::remove_file(project.root.join("build.rs")).unwrap();
    run(&mut project.cargo("build")).assert_failure("a kernel needs a build.rs");
}

fn failures_are_explained(project: &Project) {
    project.edit("src/tests.rs", |tests| tests + FAILING_TESTS);
    // Alone, so that no twin's failure cuts this kernel's report short.
    project.edit(".cargo/config.toml", |it| it.replace(r#", "--twin""#, ""));
    let outcome = project.boot("test failing -- --nocapture");
    project.edit(".cargo/config.toml", |it| {
        it.replace(r#""run-kernel""#, r#""run-kernel", "--twin""#)
    });
    outcome
        .assert_failure("the kernel stopped: for good")
        .assert_printed("] error: the peer rejected the connection")
        .assert_printed("] error: Some(7)")
        .assert_printed("failed: kernel::tests::failing::a_panic")
        .assert_printed("test result: 0 passed; 5 failed; 2 filtered out");

    for test in ["a_panic", "a_fault"] {
        let (_, report) = outcome.stdout.split_once(&format!("::{test}\n")).unwrap();
        let names = (report.lines().filter_map(|it| it.strip_prefix("    0x")))
            .map(|it| it.split_once(' ').unwrap().1)
            .filter(|name| !name.starts_with("core::ops::function::"));
        let expected = [&format!("{test}::{{{{closure}}}}"), "inner", "outer"];
        let expected = expected.map(|name| format!("kernel::tests::failing::{name}"));
        assert_eq!(Vec::from_iter(names.take(3)), expected, "{outcome}");
    }
}

fn a_missing_ring_is_named(project: &Project) {
    project.edit("src/main.rs", |main| {
        let (before, after) = main.rsplit_once("qp.ring();").unwrap();
        before.to_owned() + &after.replace("PATIENCE", "Duration::from_millis(300)")
    });
    (project.boot("run").assert_status(1))
        .assert_printed("] error: timed out waiting for a completion")
        .assert_printed("call `ring()`");
}
