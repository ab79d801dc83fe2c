#!/bin/bash
# Builds the Debian package, and prints its path.
#
#   deb.sh [BINARY FOLDER]
#
# Given a `pollux` that is built already, it packs that one into FOLDER.
set -euo pipefail
umask 022
root=$(realpath "$(dirname "$0")/..")

fail() {
    echo "$0: $*" >&2
    exit 1
}

in_checkout() {
    (cd "$root" && "$@")
}

# completions SHELL FILE
completions() {
    "$binary" completions "$1" | install -D -m 644 /dev/stdin "$tree/usr/share/$2"
}

# The crates of others that are linked into the command or into its firmware.
linked_crates() {
    in_checkout cargo tree --quiet --locked --package pollux --package kernel --features kernel/image \
        --edges normal,no-proc-macro --prefix none --format '{p}: {l}' |
        grep -v -e '(/' -e '^$' | sed 's/ (\*)$//' | sort -u
}

add_documents() {
    local folder=$tree/usr/share/doc/pollux
    install -D -m 644 -t "$folder" "$root"/{README.md,CHANGELOG.md,LICENSE-APACHE,LICENSE-MIT}
    cp -r --no-preserve=mode "$root/docs" "$folder"
    {
        printf 'Pollux is under the MIT licence or the Apache License 2.0, at your option.\n\n'
        cat "$root/LICENSE-MIT"
        printf '\nThe Apache License 2.0 is in /usr/share/common-licenses/Apache-2.0.\n'
        printf '\nThe program contains these crates, under their own licences:\n\n'
        linked_crates
    } >"$folder/copyright"
}

libraries() {
    # dpkg-shlibdeps insists on a source package around it.
    install -D -m 644 /dev/null "$work/debian/control"
    env -C "$work" dpkg-shlibdeps -O "$tree/usr/bin/pollux" | sed -n 's/^shlibs:Depends=//p'
}

add_control() {
    local depends
    mkdir "$tree/DEBIAN"
    depends=$(libraries)
    (cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$tree/DEBIAN/md5sums"
    cat >"$tree/DEBIAN/control" <<CONTROL
Package: pollux
Version: $version
Architecture: amd64
Maintainer: ${DEBFULLNAME:-The Pollux contributors} <${DEBEMAIL:-pollux@example.invalid}>
Installed-Size: $(du -sk --apparent-size "$tree/usr" | cut -f 1)
Depends: $depends, apt, debian-archive-keyring
Recommends: mmdebstrap
Section: admin
Priority: optional
Description: NVMe over Fabrics appliance for Alibaba's erdma adapter
 The pollux command carries the appliance's firmware. It writes boot images,
 manages running appliances, and runs a lab in QEMU on a model of the adapter.
 At first use it downloads QEMU, GRUB and a Linux guest from Debian into the
 user's cache.
CONTROL
}

command -v dpkg-shlibdeps >/dev/null || fail "dpkg-shlibdeps is missing: install the package dpkg-dev"
case $# in
0)
    target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
    in_checkout cargo build --release --locked --package pollux --target-dir "$target"
    binary=$target/release/pollux out=$target/debian
    ;;
2) binary=$(realpath "$1") out=$2 ;;
*) fail "give no argument, or a pollux binary and a folder for the package" ;;
esac

version=$("$binary" --version)
# Debian sorts a pre-release before its release only after a tilde.
version=$(tr - '~' <<<"${version#pollux }")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/debian/pollux

install -D --strip "$binary" "$tree/usr/bin/pollux"
completions bash bash-completion/completions/pollux
completions fish fish/vendor_completions.d/pollux.fish
completions zsh zsh/vendor-completions/_pollux
add_documents
add_control
mkdir -p "$out"
dpkg-deb --root-owner-group --build "$tree" "$out/pollux_${version}_amd64.deb" >/dev/null
echo "$out/pollux_${version}_amd64.deb"
