# shellcheck shell=bash
# No daemon of LVM's runs here, and udev has never heard of these devices.
export LVM_SYSTEM_DIR=/tmp/lvm LVM_SUPPRESS_FD_WARNINGS=1
mkdir "$LVM_SYSTEM_DIR"
cat >"$LVM_SYSTEM_DIR/lvm.conf" <<END
devices { obtain_device_list_from_udev = 0 use_devicesfile = 0 filter = ["a|loop|", "r|.*|"] }
activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }
global { thin_check_executable = "" event_activation = 0 }
backup { backup = 0 archive = 0 }
END
