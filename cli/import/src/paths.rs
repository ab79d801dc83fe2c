//! What one of Linux's device paths is, as far as its name tells.

use config::Partition;

pub(crate) const BY_ID: &str = "/dev/disk/by-id/";
pub(crate) const BY_PATH: &str = "/dev/disk/by-path/";

/// A device that Pollux can serve in place.
pub(crate) enum Device<'a> {
    Drive,
    /// With its drive's path, if its own tells that.
    Partition(Option<&'a str>, Partition),
    /// Perhaps an LVM2 volume, with the names of its group and its own.
    Volume(String, String),
}

pub(crate) fn classify(path: &str) -> Option<Device<'_>> {
    if is_whole_drive(path) {
        return Some(Device::Drive);
    }
    partition(path).or_else(|| volume(path))
}

fn partition(path: &str) -> Option<Device<'_>> {
    if let Some(uuid) = path.strip_prefix("/dev/disk/by-partuuid/") {
        // Those of an MBR are shorter.
        let digits = Some(uuid.replace('-', "")).filter(|it| it.len() == 32)?;
        let uuid = u128::from_str_radix(&digits, 16).ok()?.to_be_bytes();
        return Some(Device::Partition(None, Partition::Uuid(uuid)));
    }
    let (start, number) =
        path.split_at(path.trim_end_matches(|it: char| it.is_ascii_digit()).len());
    let drive = match start {
        _ if start.starts_with("/dev/disk/") => start.strip_suffix("-part")?,
        _ if start.starts_with("/dev/nvme") => start.strip_suffix('p')?,
        _ => start,
    };
    let number = Partition::Number(number.parse().ok()?);
    is_whole_drive(drive).then_some(Device::Partition(Some(drive), number))
}

fn volume(path: &str) -> Option<Device<'_>> {
    let mapped = ["/dev/mapper/", "/dev/disk/by-id/dm-name-"].map(|it| path.strip_prefix(it));
    let names = match mapped {
        // The device mapper doubles each dash within a name.
        [Some(name), _] | [_, Some(name)] if !name.contains('/') => {
            name.replace("--", " ").replace('-', "/").replace(' ', "-")
        }
        _ => path.strip_prefix("/dev/")?.into(),
    };
    let (group, name) = names.split_once('/')?;
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "+_.-/".contains(it);
    (path.chars().all(is_plain) && !name.is_empty() && !name.contains('/'))
        .then(|| Device::Volume(group.into(), name.into()))
}

/// Whether `path` is known to be a whole drive, or a whole namespace of an NVMe drive.
fn is_whole_drive(path: &str) -> bool {
    let has_prefix = |name: &str, kinds: &[&str]| {
        // These are the characters that udev puts in a name. A slash is not among them.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "#+-.:=@_".contains(c);
        kinds.iter().any(|kind| name.starts_with(kind))
            && name.chars().all(is_plain)
            && !name.contains("-part")
    };
    if let Some(name) = path.strip_prefix(BY_ID) {
        return has_prefix(name, &["nvme-", "ata-", "scsi-", "virtio-", "wwn-"]);
    }
    if let Some(name) = path.strip_prefix(BY_PATH) {
        return has_prefix(name, &["pci-", "virtio-pci-"]);
    }
    let mut lettered = ["/dev/sd", "/dev/vd", "/dev/xvd"].into_iter();
    match lettered.find_map(|kind| path.strip_prefix(kind)) {
        Some(letters) => {
            (1..=3).contains(&letters.len()) && letters.bytes().all(|it| it.is_ascii_lowercase())
        }
        None => nvme_instance(path).is_some(),
    }
}

/// The last number in `/dev/nvme0n1`. Linux counts namespaces as it finds them, so it is no NSID.
pub(crate) fn nvme_instance(path: &str) -> Option<&str> {
    let (controller, namespace) = path.strip_prefix("/dev/nvme")?.split_once('n')?;
    (is_number(controller) && is_number(namespace)).then_some(namespace)
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}
