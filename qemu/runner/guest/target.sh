# shellcheck shell=bash disable=SC2154 # init.sh sets $own.
# The role of `--target linux`: Linux's nvmet in the appliance's place.
# The runner writes the configuration as calls of these functions.
readonly NVMET=/sys/kernel/config/nvmet
readonly COMMAND_PORT=7
readonly SECTOR=512 KIB=1024 MIB=1048576
ram_disks=0 ports=0

# subsystem NQN SERIAL MODEL FIRST_CONTROLLER LAST_CONTROLLER ALLOW_ANY_HOST
subsystem() {
    current=$NVMET/subsystems/$1
    mkdir "$current"
    printf %s "$2" >"$current/attr_serial"
    printf %s "$3" >"$current/attr_model"
    echo "$5" >"$current/attr_cntlid_max"
    echo "$4" >"$current/attr_cntlid_min"
    echo "$6" >"$current/attr_allow_any_host"
}

# host NQN KEY CONTROLLER_KEY HASH GROUP
host() {
    local folder=$NVMET/hosts/$1
    mkdir "$folder"
    printf %s "$2" >"$folder/dhchap_key"
    [[ -z $3 ]] || printf %s "$3" >"$folder/dhchap_ctrl_key"
    printf %s "hmac($4)" >"$folder/dhchap_hash"
    printf %s "${5/none/null}" >"$folder/dhchap_dhgroup"
}

# tls_key HOST_NQN SUBSYSTEM_NQN KEY
tls_key() {
    modprobe -a nvmet-tcp tls gcm aesni-intel
    pgrep tlshd >/dev/null || { tlshd & }
    nvme check-tls-key --hostnqn "$1" --subsysnqn "$2" --keydata "$3" --identity 0 --insert >/dev/null
}

# unsupported STORAGE
unsupported() {
    announce "fatal: --target linux serves only RAM and whole drives, and not $1"
    exec sleep infinity
}

# allow HOST_NQN
allow() {
    mkdir -p "$NVMET/hosts/$1"
    ln -s "$NVMET/hosts/$1" "$current/allowed_hosts/"
}

# load_ram_disks COUNT LARGEST_BYTES
load_ram_disks() {
    modprobe brd rd_nr="$1" rd_size=$(($2 / KIB))
}

# ram BYTES BLOCK_SIZE: sets $device.
ram() {
    local name=ram$((ram_disks++))
    # brd is the fastest, but all its disks have one size and small blocks.
    if (($2 != SECTOR || $1 != $(<"/sys/block/$name/size") * SECTOR)); then
        name=null$name
        null_disk "$name" $((($1 + MIB - 1) / MIB)) "$2"
    fi
    device=/dev/$name
    if (($1 != $(<"/sys/block/$name/size") * SECTOR)); then
        modprobe loop
        device=$(losetup --find --show --sizelimit "$1" --sector-size "$2" "$device")
    fi
}

# null_disk NAME MEBIBYTES BLOCK_SIZE
null_disk() {
    local disk=/sys/kernel/config/nullb/$1
    modprobe null_blk nr_devices=0
    mkdir "$disk"
    echo "$2" >"$disk/size"
    echo "$3" >"$disk/blocksize"
    echo 0 >"$disk/irqmode"
    echo 1 >"$disk/memory_backed"
    echo 1 >"$disk/power"
}

# drive SERIAL NSID: sets $device, to nothing if the drive is missing.
drive() {
    local disk serial
    device=
    for disk in /sys/block/{vd,nvme}*; do
        [[ -e $disk/serial ]] || [[ -e $disk/nsid ]] || continue
        if [[ -e $disk/nsid ]]; then
            [[ $2 == "$(<"$disk/nsid")" ]] || continue
            read -r serial <"$disk/device/serial"
        else
            serial=$(<"$disk/serial")
        fi
        if [[ $serial == "$1" ]]; then
            device=/dev/${disk##*/}
            return
        fi
    done
    announce "no drive has the serial number $1"
}

# namespace ID UUID NGUID: exports $device.
namespace() {
    local folder=$current/namespaces/$1
    [[ $device ]] || return 0
    mkdir "$folder"
    printf %s "$device" >"$folder/device_path"
    [[ -z $2 ]] || echo "$2" >"$folder/device_uuid"
    [[ -z $3 ]] || echo "$3" >"$folder/device_nguid"
    echo 1 >"$folder/enable"
}

# address FOLDER TRANSPORT ADDRESS SERVICE
address() {
    mkdir "$1"
    echo "$2" >"$1/addr_trtype"
    echo ipv4 >"$1/addr_adrfam"
    echo "$3" >"$1/addr_traddr"
    echo "$4" >"$1/addr_trsvcid"
}

# port TRANSPORT SERVICE HAS_TLS
port() {
    current=$NVMET/ports/$((++ports))
    [[ $1 == rdma ]] || modprobe "nvmet-$1"
    address "$current" "$1" "${LAB_ADDRESSES%/*}" "$2"
    [[ $3 == false ]] || echo tls1.3 >"$current/addr_tsas"
}

# serve NQN: on the last port.
serve() {
    ln -s "$NVMET/subsystems/$1" "$current/subsystems/"
}

# referral TRANSPORT ADDRESS SERVICE
referral() {
    address "$current/referrals/$1:$2:$3" "$@"
    echo 1 >"$current/referrals/$1:$2:$3/enable"
}

socat "TCP4-LISTEN:$COMMAND_PORT,fork,reuseaddr,backlog=64" "EXEC:bash /lab/job,nofork" &
shopt -s nullglob
modprobe -a nvmet-rdma virtio_blk
mount -t configfs configfs /sys/kernel/config
# shellcheck source=/dev/null
source "$own/nvmet"

until grep -q "$(printf :%04X "$COMMAND_PORT") " /proc/net/tcp; do sleep 0.1; done
announce "serving on ${LAB_ADDRESSES%/*}"
exec sleep infinity
