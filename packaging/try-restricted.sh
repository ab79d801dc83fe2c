#!/bin/bash
# Sets the lab up from nothing and runs it, under the conditions of Ubuntu 24.04:
# an ordinary user with no user namespaces, apt sources that are not Debian's,
# and a keyring that ends with Debian 12. The machine itself is not changed.
set -euo pipefail
readonly KEYRINGS=/usr/share/keyrings

fail() {
    echo "$0: $*" >&2
    exit 1
}

# Linux gives no user namespace to a process in a chroot.
as_user() {
    chroot --userspec=nobody:nogroup /mnt env -i -C "$work" HOME="$work/my home" PATH=/usr/bin:/bin "$@"
}

# refused TEXT: the demo must fail with this complaint, and fetch no package.
refused() {
    local complaint
    if complaint=$(as_user ./pollux demo 2>&1); then fail "the demo ran, but should say: $1"; fi
    [[ $complaint == *"$1"* ]] || fail "expected \"$1\" in: $complaint"
    [[ -z $(find "$work" -name '*.deb') ]] || fail "packages were fetched before: $1"
    echo "refused: $1"
}

disguise_machine() {
    local folder
    mount --rbind / /mnt
    cp "$KEYRINGS"/debian-archive-bookworm-automatic.gpg "$work"
    for folder in "$KEYRINGS" /etc/apt /var/lib/apt/lists; do mount -t tmpfs -o mode=755 tmpfs "/mnt$folder"; done
    mkdir /mnt/etc/apt/{sources.list.d,apt.conf.d,trusted.gpg.d}
    printf '%s\n' 'Types: deb' 'URIs: http://mirror.example/ubuntu/' 'Suites: noble noble-updates' \
        'Components: main universe' >/mnt/etc/apt/sources.list.d/ubuntu.sources
    printf '%s\n' ID=ubuntu ID_LIKE=debian VERSION_CODENAME=noble >"$work/os-release"
    mount --bind "$work/os-release" "/mnt$(realpath /etc/os-release)"
}

try() {
    local keyring=/mnt$KEYRINGS/debian-archive-keyring.gpg
    disguise_machine
    if as_user unshare --user true 2>/dev/null; then fail "the user still has user namespaces"; fi

    refused "install the package debian-archive-keyring"
    : >"$keyring"
    refused "upgrade the package debian-archive-keyring"
    cp "$work/debian-archive-bookworm-automatic.gpg" "$keyring"
    mount --bind /dev/null "/mnt$(command -v mmdebstrap)"
    refused "install the package mmdebstrap"
    umount "/mnt$(command -v mmdebstrap)"

    as_user ./pollux demo
    as_user ./pollux image --out "my home/pollux.img"
    echo 'echo written >/share/by-the-host' | as_user ./pollux host --share "my home"
    [[ $(<"$work/my home/by-the-host") == written ]] || fail "the Linux host cannot write in /share"
    echo "passed"
}

(($# == 1)) || fail "give the path of a pollux binary"
((EUID == 0)) || fail "run it as root, which it needs to make the user's surroundings"
command -v mmdebstrap >/dev/null || fail "install the package mmdebstrap"
if [[ ${POLLUX_TRIAL-} ]]; then
    work=$POLLUX_TRIAL
    try
else
    work=$(mktemp -d /var/tmp/pollux-trial.XXXXXX)
    trap 'rm -rf --one-file-system "$work"' EXIT
    chmod 755 "$work"
    install "$1" "$work/pollux"
    install -d -o nobody "$work/my home"
    POLLUX_TRIAL=$work unshare --mount "$0" "$1"
fi
