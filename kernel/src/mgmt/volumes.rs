//! `GET` and `DELETE /api/v1/volumes`.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use labels::Fault;
use labels::lvm::Listing;

use super::json::{Json, object};
use crate::config::{Backing, Config};
use crate::gather::gather;

/// The subsystem and the id of the namespace on each volume, by its group and its name.
pub(super) fn exports(config: &Config) -> BTreeMap<(&str, &str), (&str, u32)> {
    let namespaces = (config.subsystems.iter())
        .flat_map(|subsystem| subsystem.namespaces.iter().map(move |it| (subsystem, it)));
    let volumes = namespaces.filter_map(|(subsystem, namespace)| match &namespace.backing {
        Backing::Volume { group, name } => {
            Some(((&**group, &**name), (&*subsystem.nqn, namespace.id)))
        }
        _ => None,
    });
    gather(volumes)
}

/// JSON that has been written already.
struct Raw(String);

impl Json for Raw {
    fn write(&self, out: &mut String) {
        out.push_str(&self.0);
    }
}

fn raw(value: &dyn Json) -> Raw {
    let mut text = String::new();
    value.write(&mut text);
    Raw(text)
}

pub(super) fn write(
    out: &mut String,
    groups: &[(String, Result<Listing, Fault>)],
    config: &Config,
) {
    let exports = exports(config);
    let groups = groups.iter().map(|(group, listing)| {
        let problem = listing.as_ref().map_or_else(Some, |it| it.problem.as_ref());
        let listing = listing.as_ref().ok();
        let volumes = listing.into_iter().flat_map(|it| &it.volumes);
        let volumes = volumes.map(|(name, bytes, kind)| {
            let export = exports.get(&(group, name));
            raw(&object! {
                "name": name,
                "bytes": bytes,
                "subsystem": export.map(|it| it.0),
                "id": export.map(|it| it.1),
                "problem": kind.map(|kind| format!("it is {kind}")),
            })
        });
        raw(&object! {
            "name": group,
            "bytes": listing.map(|it| it.bytes),
            "free_bytes": listing.map(|it| it.free_bytes),
            "problem": problem.map(Fault::to_string),
            "volumes": Vec::from_iter(volumes).as_slice(),
        })
    });
    object! { "groups": Vec::from_iter(groups).as_slice() }.write(out);
}
