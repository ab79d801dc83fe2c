//! Linux's unmodified driver and tools judge the adapter model, from both ends of a connection.

use std::fs;

use end_to_end::{Pollux, tempdir};

#[test]
fn two_linux_guests_work_on_the_model_and_break_no_rule() {
    judge("iwarp");
}

#[test]
#[ignore = "sets up a second Linux kernel, and takes two minutes"]
fn roce_mode_passes_its_judges_too() {
    judge("roce");
}

fn judge(fabric: &str) {
    let share = tempdir().unwrap();
    for (name, text) in [
        ("verbs.py", include_str!("../scripts/model/verbs.py")),
        ("suite.py", include_str!("../scripts/model/suite.py")),
        (
            "datagrams.py",
            include_str!("../scripts/model/datagrams.py"),
        ),
        ("model.md", include_str!("../../docs/internals/model.md")),
    ] {
        fs::write(share.path().join(name), text).unwrap();
    }
    // A violation fails the run.
    let outcome = Pollux::new("host")
        .args(["--target", "linux", "--cores", "2", "--fabric", fabric])
        .share(&share)
        .script("model/judges.sh")
        .run();
    outcome
        .assert_success()
        .assert_printed("every judge passed");
    print!("{}", outcome.stdout);
}
