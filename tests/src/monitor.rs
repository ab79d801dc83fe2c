//! QEMU's machine protocol, QMP.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::wait_until;

/// A connection to one QEMU.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub(crate) fn connect(socket: &Path) -> Self {
        let mut stream = None;
        wait_until("QEMU's monitor listens", || {
            stream = UnixStream::connect(socket).ok();
            stream.is_some()
        });
        let mut monitor = Self(BufReader::new(stream.unwrap()));
        monitor.execute("qmp_capabilities", "{}");
        monitor
    }

    /// Runs a command with a JSON object of arguments, and gives the reply, in JSON.
    pub fn execute(&mut self, command: &str, arguments: &str) -> String {
        let request = format!(r#"{{"execute":"{command}","arguments":{arguments}}}"#);
        self.0.get_ref().write_all(request.as_bytes()).unwrap();
        let is_reply =
            |line: &String| line.starts_with(r#"{"return""#) || line.starts_with(r#"{"error""#);
        let reply = (&mut self.0).lines().map(Result::unwrap).find(is_reply);
        let reply = reply.expect("QEMU ended without a reply");
        assert!(reply.starts_with(r#"{"return""#), "{command}: {reply}");
        reply
    }
}
