//! `POST /api/v1/reboot`.

use super::*;

#[test]
fn a_restart_is_answered_and_then_flushes_what_was_acknowledged() {
    let config = format!(
        "{MANAGEMENT}[[subsystem]]\nnqn = '{SUBSYSTEM}'\nallow_any_host = true\n\
         namespace = [{{ id = {}, drive = '{}', write_back = true }}]\n",
        FULL.id,
        SimulatedDrive::full().serial
    );
    let (lab, _) = start(Setup::new(&config));
    let (mut host, data) = (lab.connect(), FULL.pattern(1, 2));
    host.io[0].ok(FULL.write(0, &data));
    let client = Client::new(&lab, 50);
    let ask = |query| client.ask(&head(&format!("POST /api/v1/reboot{query}"), TOKEN, ""));
    assert_eq!(ask("?dry_run=true").code, 400);
    lab.pass(seconds(1));
    assert_eq!(lab.control().ending(), kernel::Ending::Shutdown);

    assert_eq!(ask("").code, 200);
    assert_eq!(client.put("", &file(&config)).0, 503);
    lab.until(|| lab.control().state() == kernel::State::Down);
    assert_eq!(lab.control().ending(), kernel::Ending::Reboot);
    assert!(console().contains("192.0.2.50 asks for a restart"));
    drop((host, client));
    let lab = lab.power_cycle();
    assert_same(&lab.connect().io[0].data(FULL.read(0, 2)), &data);
}

#[test]
fn an_upload_does_not_hold_up_a_restart() {
    let lab = managed();
    let client = Client::new(&lab, 50);
    let upload = client.connect(PORT).unwrap();
    upload.send(put_head("?dry_run", 100).as_bytes());
    lab.turns(50);
    assert_eq!(client.put("", &standard()).0, 503);
    assert_eq!(
        client.ask(&head("POST /api/v1/reboot", TOKEN, "")).code,
        200
    );
    lab.until(|| lab.control().state() == kernel::State::Down);
}
