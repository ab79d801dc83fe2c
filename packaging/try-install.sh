#!/bin/bash
# Installs the last commit with `cargo install --git`, and builds its .deb. Then it removes
# every source and build file, and runs both commands from another folder.
#
#   try-install.sh [build|run FOLDER]
#
# With arguments it does one half, and keeps FOLDER.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")

fail() {
    echo "$0: $*" >&2
    exit 1
}

build() (
    local scaffold=$work/scaffold settings=${CARGO_HOME:-$HOME/.cargo}/config.toml
    # A home of its own, so that Cargo's checkout goes away with the rest.
    export CARGO_HOME=$scaffold/cargo CARGO_TARGET_DIR=$scaffold/target
    mkdir -p "$CARGO_HOME"
    if [[ -e $settings ]]; then cp "$settings" "$CARGO_HOME"; fi
    cd "$work"
    git clone --quiet "$root" "$scaffold/checkout"
    cargo install --git "file://$scaffold/checkout" pollux --root "$work/by-cargo"
    cp "$("$scaffold/checkout/packaging/deb.sh")" "$work/pollux.deb"
    rm -rf "$scaffold"
)

run() {
    local pollux
    apt-get install --simulate --quiet=2 "$work/pollux.deb"
    dpkg-deb --extract "$work/pollux.deb" "$work/by-dpkg"
    mkdir -p "$work/elsewhere"
    cd "$work/elsewhere"
    for pollux in "$work"/{by-cargo,by-dpkg/usr}/bin/pollux; do
        echo "== $pollux"
        [[ $("$pollux" --version) == "pollux $(dpkg-deb --field "$work/pollux.deb" Version | tr '~' -)" ]] ||
            fail "its version is not the package's"
        "$pollux"
        rm -f pollux.img
        "$pollux" image --out pollux.img
        grep -q 'serving on' pollux.img || fail "the image has no firmware in it"
    done
    echo "passed"
}

case $#:${1-} in
0:)
    work=$(mktemp -d /var/tmp/pollux-install.XXXXXX)
    trap 'rm -rf "$work"' EXIT
    build
    run
    ;;
2:build | 2:run)
    work=$(realpath -m "$2")
    "$1"
    ;;
*) fail "give no argument, or \`build FOLDER\`, or \`run FOLDER\`" ;;
esac
