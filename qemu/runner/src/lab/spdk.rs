//! The user's build of SPDK's target, in the place of nvmet.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kernel::config::{Backing, Config, Transport};
use serde_json::{Value, json};

use crate::plan::Station;

/// Where a Debian guest has its libraries.
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
/// `guest/spdk.sh` puts the drive's PCI address in its place.
const DRIVE_ADDRESS: &str = "@DRIVE@";

/// Copies `program` to the guest's `folder`, with the libraries that are its own or that the guest's
/// `root` lacks.
pub(super) fn copy_program(program: &Path, root: &Path, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::copy(program, folder.join("nvmf_tgt"))?;
    let listing = Command::new("ldd").arg(program).output();
    for line in String::from_utf8_lossy(&listing.context("cannot run ldd")?.stdout).lines() {
        let Some((name, place)) = line.trim().split_once(" => ") else {
            continue;
        };
        let path = place.rsplit_once(" (").map(|it| Path::new(it.0));
        let path = path.with_context(|| format!("{program:?} needs {name}: install that"))?;
        let is_shared = path.starts_with("/lib") || path.starts_with("/usr/lib");
        if !(is_shared && root.join(LIBRARIES).join(name).exists()) {
            fs::copy(path, folder.join(name))?;
        }
    }
    Ok(())
}

/// SPDK's JSON for the first subsystem and the last port of `config`, tuned as for one busy core.
pub(super) fn settings(config: &Config, station: Station) -> Result<Value> {
    let call = |method: &str, params: Value| json!({"method": method, "params": params});
    let (subsystem, port) = (config.subsystems.first().zip(config.ports.last()))
        .context("SPDK needs a subsystem and a port")?;
    ensure!(!port.tls.0, "SPDK is not set up for TLS");
    let (nqn, trtype) = (&subsystem.nqn, port.transport.name());
    let mut transport = match port.transport {
        Transport::Rdma => json!({"no_srq": true, "num_cqe": 4096}),
        Transport::Tcp => json!({"zcopy": true, "c2h_success": false}),
    };
    (transport["trtype"], transport["max_io_size"]) = (trtype.into(), nvmf::MAX_TRANSFER.into());
    let mut nvmf = vec![
        call("nvmf_create_transport", transport),
        call(
            "nvmf_create_subsystem",
            json!({"nqn": nqn, "allow_any_host": true}),
        ),
    ];
    let mut bdevs = Vec::new();
    for namespace in &subsystem.namespaces {
        let mut name = format!("disk{}", namespace.id);
        if let Backing::Ram { size, block_size } = namespace.backing {
            let blocks = size / u64::from(block_size);
            let shape = json!({"name": name, "num_blocks": blocks, "block_size": block_size});
            bdevs.push(call("bdev_malloc_create", shape));
        } else {
            let place = json!({"name": name, "trtype": "pcie", "traddr": DRIVE_ADDRESS});
            bdevs.push(call("bdev_nvme_attach_controller", place));
            name += "n1";
        }
        let export = json!({"nqn": nqn, "namespace": {"nsid": namespace.id, "bdev_name": name}});
        nvmf.push(call("nvmf_subsystem_add_ns", export));
    }
    let (ip, service) = (station.ip.to_string(), port.service.to_string());
    let address = json!({"trtype": trtype, "adrfam": "ipv4", "traddr": ip, "trsvcid": service});
    let listener = json!({"nqn": nqn, "listen_address": address});
    nvmf.push(call("nvmf_subsystem_add_listener", listener));
    let sockets = json!({
        "impl_name": "posix", "enable_zerocopy_send_server": false, "enable_recv_pipe": false,
    });
    // SPDK reads into several buffers at once, and erdma fills only the first.
    let buffers = json!({"large_bufsize": nvmf::MAX_TRANSFER + 8192, "large_pool_count": 192});
    Ok(json!({"subsystems": [
        {"subsystem": "iobuf", "config": [call("iobuf_set_options", buffers)]},
        {"subsystem": "sock", "config": [call("sock_impl_set_options", sockets)]},
        {"subsystem": "bdev", "config": bdevs},
        {"subsystem": "nvmf", "config": nvmf},
    ]}))
}
