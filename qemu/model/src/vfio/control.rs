//! The socket beside each function's own: one line asks about it or breaks it, and one answers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use super::ACCEPT_BACKOFF;
use crate::{Adapter, Crash};

const MAX_LINE: u64 = 64;
/// How long a silent client may keep the next one waiting.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn path(socket: &Path) -> PathBuf {
    socket.with_added_extension("control")
}

/// A function serves its guest even without this socket, whose name may be too long.
pub(super) fn bind(socket: &Path) -> Option<UnixListener> {
    let path = path(socket);
    let listener = super::bind(&path);
    let warn = |error| eprintln!("erdma-model: going on without {path:?}: {error}");
    listener.map_err(warn).ok()
}

pub(super) fn spawn(listener: UnixListener, adapter: Adapter) {
    thread::spawn(move || {
        for client in listener.incoming() {
            match client {
                // An error is the client going away.
                Ok(client) => _ = answer(&client, &adapter),
                Err(_) => thread::sleep(ACCEPT_BACKOFF),
            }
        }
    });
}

fn answer(mut client: &UnixStream, adapter: &Adapter) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_LINE)).read_until(b'\n', &mut line)?;
    let crash = |crash| {
        adapter.crash(crash);
        "ok\n".to_owned()
    };
    let answer = match line.trim_ascii() {
        b"fail" => crash(Crash::Reported),
        b"hang" => crash(Crash::Silent),
        b"objects" => {
            let held = adapter.objects();
            format!(
                "qps={} cqs={} mrs={} eqs={} doorbell_sets={}\n",
                held.qps, held.cqs, held.mrs, held.eqs, held.doorbell_sets
            )
        }
        _ => "error: send `objects`, `fail` or `hang`\n".to_owned(),
    };
    client.write_all(answer.as_bytes())
}
