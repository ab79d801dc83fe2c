//! The vfio-user face: functions for QEMU's guests.

mod args;
mod backend;
mod control;
mod pci;

use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io, thread};

use vfio_user::{Error, Server};

use crate::{Adapter, Fabric};
use backend::Backend;

const USAGE_ERROR: u8 = 2;
/// Keeps a lasting failure to accept, such as too many open files, from spinning.
const ACCEPT_BACKOFF: Duration = Duration::from_secs(1);

/// Serves one erdma function for each `--function SOCKET,MAC` in `args`, until killed.
///
/// With `--roce`, they are in RoCEv2 mode. `args` does not include the program's name. Violations go to standard error.
pub fn serve(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    let (modes, args): (Vec<_>, Vec<_>) = args.into_iter().partition(|arg| arg == "--roce");
    let (lenient, args): (Vec<_>, Vec<_>) =
        (args.into_iter()).partition(|arg| arg == "--msix-optional");
    let functions = match args::parse(args) {
        Ok(functions) => functions,
        Err(problem) => {
            eprintln!("erdma-model: {problem}\n{}", args::USAGE);
            return ExitCode::from(USAGE_ERROR);
        }
    };
    let fabric = Fabric::new();
    fabric.configure(|settings| settings.roce = !modes.is_empty());
    fabric.configure(|settings| settings.needs_msix = lenient.is_empty());
    for args::FunctionArg {
        socket,
        mac,
        is_dead,
    } in functions
    {
        // It comes first, so that it exists once the function's socket does.
        let control = control::bind(&socket);
        let adapter = Adapter::new(&fabric, mac);
        adapter.with(|device| device.is_dead = is_dead);
        let served = bind(&socket).and_then(|listener| spawn(listener, adapter.clone()));
        match (served, control) {
            (Ok(()), Some(control)) => control::spawn(control, adapter),
            (Ok(()), None) => {}
            (Err(error), control) => {
                if control.is_some() {
                    _ = fs::remove_file(control::path(&socket));
                }
                eprintln!("erdma-model: cannot listen at {socket:?}: {error}; choose another path");
                return ExitCode::FAILURE;
            }
        }
    }
    loop {
        thread::park();
    }
}

/// Listens at `path`, in place of a socket that a killed server left there.
pub(crate) fn bind(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

pub(crate) fn spawn(listener: UnixListener, adapter: Adapter) -> io::Result<()> {
    let serve_guests = move || {
        let server = Server::from_owned_fd(listener.into(), true, pci::irqs(), pci::regions());
        loop {
            // Any other error is the guest dying in the middle of a message.
            if let Err(Error::SocketAccept(error)) = server.run(&mut Backend::new(&adapter)) {
                eprintln!("erdma-model: cannot accept a guest: {error}");
                thread::sleep(ACCEPT_BACKOFF);
            }
        }
    };
    thread::Builder::new()
        .name("vfio-user".into())
        .spawn(serve_guests)
        .map(drop)
}
