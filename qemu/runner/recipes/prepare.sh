# shellcheck shell=bash
# Checks that this machine can run the other recipes, then fetches Debian's
# package lists.
readonly SUITE=trixie
readonly KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
readonly NEEDED_MB=3000

refuse() {
    echo "$*" >&2
    exit 1
}

own_apt() {
    env -u APT_CONFIG "$@"
}

# shellcheck disable=SC2016 # apt expands the fields.
own_mirrors() {
    own_apt apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'
    # A machine that never ran `apt-get update` knows no labels yet.
    # shellcheck source=/dev/null
    source /etc/os-release
    if [[ ${ID-} == debian ]]; then
        own_apt apt-get indextargets --no-release-info --format '$(REPO_URI)' \
            "Release: ${VERSION_CODENAME-}" 'Component: main'
    fi
}

# The mirror that Debian's bootstrap tool writes into a new system, here one with no package.
# shellcheck disable=SC2016 # apt expands the fields.
default_mirror() {
    [[ -x $(command -v mmdebstrap) ]] ||
        refuse "apt knows no Debian mirror: install the package mmdebstrap, which knows one," \
            "or set POLLUX_MIRROR to the address of one"
    own_apt mmdebstrap --quiet --mode=chrootless --variant=extract \
        --skip=check/chrootless,update "$SUITE" bare >&2 || return 0
    own_apt apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        -o Dir::Etc::sourcelist="$PWD/bare/etc/apt/sources.list" \
        -o Dir::Etc::sourceparts="$PWD/bare/etc/apt/sources.list.d" "Release: $SUITE" | sed -n 1p
}

[[ $(uname -m) == x86_64 ]] || refuse "the lab needs an x86-64 machine"
for need in apt-get:apt dpkg-deb:dpkg tar:tar xargs:findutils; do
    command -v "${need%:*}" >/dev/null ||
        refuse "${need%:*} is missing: install the package ${need#*:}"
done
[[ -r $KEYRING ]] ||
    refuse "$KEYRING is missing, so downloads cannot be checked: install the package debian-archive-keyring"
(($(df --output=avail -m . | tail -n 1) >= NEEDED_MB)) ||
    refuse "the cache needs $NEEDED_MB MB of free space: make room, or set POLLUX_CACHE"
mirror=${POLLUX_MIRROR:-$(own_mirrors | sed -n 1p)}
[[ $mirror ]] || mirror=$(default_mirror)
[[ $mirror ]] || refuse "mmdebstrap names no Debian mirror: set POLLUX_MIRROR to the address of one"
[[ $mirror != *[[:space:]]* ]] || refuse "POLLUX_MIRROR has a space in it: give one address"
[[ $DEBIAN != *[\"$'\n']* ]] || refuse "apt cannot use a path with a quote in it: set POLLUX_CACHE"

# With "file:", apt would leave the packages where they are.
mirror=${mirror/#file:/copy:}
mkdir -p "$DEBIAN"/{lists,archives,empty}/partial
: >"$DEBIAN/status"
for suite in "$SUITE" "$SUITE-backports"; do
    echo "deb [signed-by=$KEYRING] $mirror $suite main"
done >"$DEBIAN/sources.list"
# The machine's own settings may hold hooks that change it: take only its proxies.
own_apt apt-config dump --no-empty Acquire::http Acquire::https >"$APT_CONFIG"
cat >>"$APT_CONFIG" <<EOF
Dir::State "$DEBIAN";
Dir::State::status "$DEBIAN/status";
Dir::Cache "$DEBIAN";
Dir::Etc::main "/dev/null";
Dir::Etc::parts "$DEBIAN/empty";
Dir::Etc::preferences "/dev/null";
Dir::Etc::preferencesparts "$DEBIAN/empty";
Dir::Etc::sourcelist "$DEBIAN/sources.list";
Dir::Etc::sourceparts "$DEBIAN/empty";
APT::Architectures { "amd64"; };
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un 2>/dev/null)";
Acquire::Languages "none";
Acquire::Retries "3";
EOF

echo "fetching the lists of $SUITE"
if ! apt-get update -qq --error-on=any 2>update.log; then
    cat update.log >&2
    if grep -qE 'NO_PUBKEY|Missing key|is not signed' update.log; then
        refuse "no key in $KEYRING signed the mirror's lists:" \
            "upgrade the package debian-archive-keyring, or set POLLUX_MIRROR"
    fi
    refuse "cannot fetch Debian's package lists: check the network, or set POLLUX_MIRROR"
fi
