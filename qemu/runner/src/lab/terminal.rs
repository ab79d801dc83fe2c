//! The user's terminal, joined to a shell on the Linux host.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use rustix::termios::{self, OptionalActions, Termios};

use super::Rack;
use super::machine::Assembly;

pub(super) struct Terminal {
    socket: PathBuf,
    /// The settings to put back.
    saved: Option<Termios>,
}

impl Terminal {
    /// Gives the machine a console for the shell.
    pub(super) fn install(rack: &Rack, machine: &mut Assembly) -> Self {
        let socket = rack.group.path("shell");
        let back_end = format!(
            "socket,id=shell,server=on,wait=off,path={}",
            socket.display()
        );
        machine
            .qemu
            .args(["-chardev", &back_end, "-device", "virtio-serial-pci"]);
        machine.qemu.args(["-device", "virtconsole,chardev=shell"]);
        Self {
            socket,
            saved: None,
        }
    }

    /// The terminal's size, in `stty`'s words.
    pub(super) fn size() -> String {
        let size = termios::tcgetwinsize(io::stdin());
        let (rows, columns) = size.map_or((0, 0), |size| (size.ws_row, size.ws_col));
        format!("rows {rows} columns {columns}")
    }

    /// Passes every key to the shell, Ctrl-C included, until this value is dropped.
    pub(super) fn attach(&mut self) -> Result<()> {
        let input = UnixStream::connect(&self.socket).context("cannot reach the host's shell")?;
        let output = input.try_clone()?;
        let mut settings = termios::tcgetattr(io::stdin())?;
        self.saved = Some(settings.clone());
        // The runner's own messages still need their line breaks translated.
        let output_modes = settings.output_modes;
        settings.make_raw();
        settings.output_modes = output_modes;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings)?;
        thread::spawn(move || pump(io::stdin(), input));
        thread::spawn(move || pump(output, io::stdout()));
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            // This fails only when the terminal has gone.
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, saved);
        }
    }
}

/// Copies without waiting for whole lines.
fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 4096];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
        to.flush()?;
    }
    Ok(())
}
