//! The `erdma-model` program, as a vfio-user client sees it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use erdma::abi::doorbell;
use erdma::abi::register::*;
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_BAR0_REGION_INDEX as BAR0, VFIO_PCI_CONFIG_REGION_INDEX as CONFIG,
};
use vfio_user::Client;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn model(socket: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_erdma-model"));
    command
        .arg("--function")
        .arg(format!("{},52:54:00:12:34:56", socket.display()));
    command
}

fn connect(socket: &Path) -> Client {
    let attempt = |_| {
        Client::new(socket)
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
            .ok()
    };
    (0..3000).find_map(attempt).expect("the model listens")
}

fn read(client: &mut Client, region: u32, offset: usize) -> u32 {
    let mut bytes = [0; 4];
    client
        .region_read(region, offset as u64, &mut bytes)
        .unwrap();
    u32::from_le_bytes(bytes)
}

#[test]
fn it_names_a_violator_and_outlives_its_guests() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("erdma.sock");
    // What a killed server leaves behind.
    drop(UnixListener::bind(&socket).unwrap());
    let mut server = Server(model(&socket).stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(server.0.stderr.take().unwrap()).lines();

    for _ in 0..2 {
        let mut guest = connect(&socket);
        assert_eq!(read(&mut guest, CONFIG, 0), 0x107f_1ded);
        assert_eq!(read(&mut guest, BAR0, MAC_LOW), 0x0012_3456);
        assert_eq!(read(&mut guest, BAR0, STATUS), 0);
        guest
            .region_write(BAR0, CONTROL as u64, &CONTROL_RESET.to_le_bytes())
            .unwrap();
        assert_eq!(read(&mut guest, BAR0, STATUS), STATUS_RESET_DONE);
        for (offset, bytes, expected) in [
            (
                doorbell::SQ,
                &[0; 8][..],
                "Doorbell: doorbell 0x5f000 was rung before start-up",
            ),
            (
                CONTROL,
                &CONTROL_INIT.to_le_bytes(),
                "Register: start-up needs bus mastering",
            ),
        ] {
            guest.region_write(BAR0, offset as u64, bytes).unwrap();
            let line = lines.next().unwrap().unwrap();
            assert_eq!(line, format!("VIOLATION 52:54:00:12:34:56 {expected}"));
        }
        let (command, bus_master) = (4, [1 << 2]);
        guest.region_write(CONFIG, command, &bus_master).unwrap();
        guest
            .region_write(BAR0, CONTROL as u64, &CONTROL_INIT.to_le_bytes())
            .unwrap();
        assert!(
            lines
                .next()
                .unwrap()
                .unwrap()
                .ends_with("start-up needs MSI-X")
        );
        drop(guest);
        // A guest that dies in the middle of a message.
        UnixStream::connect(&socket)
            .unwrap()
            .write_all(&[0, 0, 10, 0])
            .unwrap();
    }
}

#[test]
fn it_leaves_a_file_at_the_sockets_path_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = model(file.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot listen at"));
    assert!(file.path().is_file());
}

#[test]
fn the_control_socket_counts_objects_and_fails_the_function() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("erdma.sock");
    let _server = Server(model(&socket).spawn().unwrap());
    let mut guest = connect(&socket);
    let ask = |line: &str| {
        let mut control = UnixStream::connect(folder.path().join("erdma.sock.control")).unwrap();
        control.write_all(line.as_bytes()).unwrap();
        let mut answer = String::new();
        control.read_to_string(&mut answer).unwrap();
        answer
    };
    assert_eq!(
        ask("objects\n"),
        "qps=0 cqs=0 mrs=0 eqs=0 doorbell_sets=0\n"
    );
    assert!(ask("explode\n").starts_with("error: "));
    for (line, status) in [("fail\n", 0), ("hang\r\n", STATUS_RESET_DONE)] {
        guest
            .region_write(BAR0, CONTROL as u64, &CONTROL_RESET.to_le_bytes())
            .unwrap();
        assert_eq!(ask(line), "ok\n");
        assert_eq!(read(&mut guest, BAR0, STATUS), status);
    }
}
