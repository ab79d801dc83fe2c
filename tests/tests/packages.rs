//! The Debian package, and the origin of what the lab downloads.
//!
//! `packaging/try-install.sh` and `packaging/try-restricted.sh` make the long checks.

use std::fs;
use std::path::Path;
use std::process::Command;

use end_to_end::{Pollux, TempDir, pollux_binary};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The temporary folder may be too small for a cache, or forbid programs.
fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Runs a command in `folder`, and gives its output.
#[track_caller]
fn output(folder: &Path, command: &mut Command) -> String {
    let output = command.current_dir(folder).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {complaint}");
    let text = String::from_utf8(output.stdout).unwrap();
    text.trim_end().to_owned()
}

#[test]
fn the_package_holds_a_command_that_works_anywhere() {
    let folder = scratch();
    let shell = |line: &str| output(folder.path(), Command::new("bash").args(["-ec", line]));
    let mut build = Command::new(Path::new(ROOT).join("packaging/deb.sh"));
    build.arg(pollux_binary()).arg(".");
    build.env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = output(folder.path(), &mut build);
    // In a checkout the version ends in its commit.
    let full = package
        .trim_start_matches("./pollux_")
        .trim_end_matches("_amd64.deb");
    assert_eq!(full.split('+').next(), Some(VERSION), "{package}");

    let depends = shell("dpkg-deb --field *.deb Depends");
    for needed in ["libc6 (>= ", "apt,", "debian-archive-keyring"] {
        assert!(depends.contains(needed), "{depends}");
    }
    shell("dpkg-deb --raw-extract *.deb tree; cd tree; md5sum --check --quiet DEBIAN/md5sums");
    let copyright = shell("cat tree/usr/share/doc/pollux/copyright");
    for text in ["MIT License", "Apache-2.0", "\nsmoltcp v", "\nmultiboot2 v"] {
        assert!(copyright.contains(text), "{copyright}");
    }

    let completed = shell(
        "source tree/usr/share/bash-completion/completions/pollux
         COMP_WORDS=(pollux ima) COMP_CWORD=1; _pollux pollux ima pollux; echo ${COMPREPLY[@]}",
    );
    assert_eq!(completed, "image");
    shell("grep -q '^#compdef pollux' tree/usr/share/zsh/vendor-completions/_pollux");
    shell("grep -q '^complete -c pollux' tree/usr/share/fish/vendor_completions.d/pollux.fish");

    let version = shell("tree/usr/bin/pollux --version");
    assert_eq!(version, format!("pollux {full}"));
    // One of the firmware's own texts.
    shell("tree/usr/bin/pollux image --out pollux.img; grep -q 'serving on' pollux.img");
}

#[test]
fn the_stripped_firmware_fits_in_4_mib() {
    let (folder, target) = (scratch(), pollux_binary().ancestors().nth(2).unwrap());
    let firmware = target.join("firmware/image/pollux-firmware");
    output(
        folder.path(),
        Command::new("strip").arg(firmware).args(["-o", "elf"]),
    );
    let size = folder.path().join("elf").metadata().unwrap().len();
    assert!(size <= 4 << 20, "{size} bytes");
}

#[test]
fn a_mirror_that_debian_has_not_signed_is_refused() {
    let folder = scratch();
    for suite in ["trixie", "trixie-backports"] {
        let lists = folder.path().join("dists").join(suite);
        fs::create_dir_all(lists.join("main/binary-amd64")).unwrap();
        fs::write(lists.join("main/binary-amd64/Packages"), "").unwrap();
        fs::write(lists.join("Release"), format!("Codename: {suite}\n")).unwrap();
    }
    let outcome = Pollux::new("demo")
        .env("POLLUX_CACHE", folder.path().join("cache"))
        .env("POLLUX_MIRROR", format!("file:{}", folder.path().display()))
        .run();
    outcome.assert_failure("signed the mirror's lists");
}
