# shellcheck shell=bash
# What every recipe starts with: Debian's packages, fetched and unpacked
# without installing anything.
#
# A recipe runs in the folder that it must fill. Its standard output is
# progress for the user; its standard error is shown only when it fails.
# $DEBIAN is a folder for apt's private state, with the downloads.
set -euo pipefail
umask 022
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin APT_CONFIG=$DEBIAN/apt.conf

# download APT_ARGUMENT...: fetches what is missing, with a line for each tenth.
download() {
    local kind percent shown=0
    apt-get install --download-only --yes -o APT::Status-Fd=3 "$@" 3>&1 >&2 |
        while IFS=: read -r kind _ percent _; do
            if [[ $kind == dlstatus ]] && ((${percent%.*} / 10 > shown)); then
                shown=$((${percent%.*} / 10))
                if ((SECONDS > 5)); then echo "  ${shown}0%"; fi
            fi
        done
}

# uris APT_ARGUMENT...: the address, file name and size of each missing package.
uris() {
    apt-get install -qq --print-uris "$@"
}

# unpack TREE APT_ARGUMENT...: fills TREE with packages and all they depend on.
unpack() {
    local tree=$1 size bytes=0 folder
    shift
    uris "$@" >/dev/null
    while read -r _ _ size _; do bytes=$((bytes + size)); done < <(uris "$@")
    echo "downloading $((bytes / 1000000)) MB"
    download "$@"

    echo "unpacking"
    for folder in bin sbin lib lib64; do
        mkdir -p "$tree/usr/$folder"
        ln -s "usr/$folder" "$tree/$folder"
    done
    # shellcheck disable=SC2016 # The inner shell expands its arguments.
    uris -o Dir::Cache::archives="$DEBIAN/empty" "$@" | cut -d ' ' -f 2 |
        xargs -P "$(nproc)" -n 1 bash -o pipefail -c \
            'dpkg-deb --fsys-tarfile "$0/$2" |
                tar -x -C "$1" --no-same-owner --no-same-permissions --keep-directory-symlink' \
            "$DEBIAN/archives" "$tree"
}

# borrow TREE PROGRAM ARGUMENT...: runs a program of TREE on TREE's libraries.
borrow() {
    local libraries=$1/usr/lib/x86_64-linux-gnu
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$1/$2" "${@:3}"
}
