# shellcheck shell=bash
# What judges the status page and the metrics in the tests: `chromium` and `promtool`, and
# `certutil` to tell Chromium whom to trust. They are scripts that run Debian's programs on this
# folder's own libraries.
unpack . chromium-headless-shell fonts-dejavu-core libnss3-tools promtool
rm -rf usr/share/{doc,locale,man}

# Chromium looks for its data beside the program that Linux started, which is the loader.
cp usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 usr/lib/chromium/loader
cat >fonts.conf <<'END'
<fontconfig>
  <dir prefix="relative">usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
</fontconfig>
END

# script NAME PROGRAM [WORDS]: WORDS, in the shell's syntax, go before the caller's arguments.
script() {
    cat >"$1" <<END
#!/bin/sh
here=\${0%/*}
libraries=\$here/usr/lib/x86_64-linux-gnu
export FONTCONFIG_FILE="\$here/fonts.conf"
exec "\$here/usr/lib/chromium/loader" --library-path "\$libraries:\$libraries/pulseaudio" \\
    "\$here/$2" ${3-} "\$@"
END
    chmod +x "$1"
}

# Chromium's own child processes must start through the script too, which a zygote's do not. Its
# sandbox would need root's help or user namespaces, and the tests open only our own page.
# shellcheck disable=SC2016 # The script expands it.
script chromium usr/lib/chromium/chromium-headless-shell \
    '--no-sandbox --no-zygote --browser-subprocess-path="$0"'
script certutil usr/bin/certutil
script promtool usr/bin/promtool
