//! What runs, what the next boot reads, and what the operator is told must all agree.

use drivers::DriveError;
use kernel::config::Config;
use kernel::store::{self, AREA_SIZE, Boot};
use sha2::{Digest, Sha256};

use super::*;

const BLOCK: usize = 4096;

fn admitting(hosts: &str) -> String {
    let subsystem = format!("[[subsystem]]\nnqn = 'a'\nallowed_hosts = [{hosts}]\n");
    file(&format!("{MANAGEMENT}{subsystem}"))
}

fn boot_file() -> String {
    admitting("'db1', 'db2'")
}

/// It shuts a host out, lets another in, and takes memory.
fn next_file() -> String {
    admitting("'db1', 'db3'") + "namespace = [{ id = 1, ram = '8MiB' }]"
}

fn parse(file: &str) -> Config {
    Config::parse(file.as_bytes()).unwrap()
}

fn area_on(medium: &SimulatedDrive) -> Vec<u8> {
    let block = |number| medium.durable_block(1, number).unwrap_or(vec![0; BLOCK]);
    (0..(AREA_SIZE / BLOCK) as u64).flat_map(block).collect()
}

/// What would run after a power cut, with this boot file.
fn next_boot(medium: &SimulatedDrive, file: &str) -> Config {
    let area = area_on(medium);
    Boot::choose(file.as_bytes(), Some(&area)).unwrap().config
}

fn new_medium() -> SimulatedDrive {
    let mut medium = SimulatedDrive::full();
    medium.serial = "BOOT";
    let mut label = store::label([7; 16], 0);
    label.resize(BLOCK, 0);
    medium.preload(1, 0, &label);
    medium
}

/// Boots with the boot file, and looks for a state drive among `others`.
fn boot_from(medium: &SimulatedDrive, others: &[&SimulatedDrive]) -> Lab {
    let (file, area) = (boot_file(), area_on(medium));
    let open = |machine: &erdma_model::Function| {
        let mut boot = Boot::choose(file.as_bytes(), Some(&area)).unwrap();
        let mut drives = Vec::from_iter(others.iter().chain([&medium]).map(|it| it.attach(1)));
        let store = boot.open_store(machine, &mut drives);
        (boot.config.to_string(), store)
    };
    // The lab starts from a text, so a first look finds the configuration that it is to run.
    let (text, _) = open(&erdma_model::Fabric::new().add_function(mac(11), 2 << 20));
    let (_, after_network) = text.split_once("\n\n").unwrap();
    let (lab, _) = start(Setup::new(after_network));
    let (_, store) = open(&lab.adapter);
    lab.control().use_store(store);
    lab.turns(10);
    lab
}

fn start_on_medium() -> (Lab, SimulatedDrive) {
    let medium = new_medium();
    (boot_from(&medium, &[]), medium)
}

/// Sends the next file, and waits until the medium has finished so many requests of its save.
/// Returns false if the save has fewer.
fn save_as_far_as(lab: &Lab, medium: &SimulatedDrive, stream: &Stream, count: usize) -> bool {
    let (before, new) = (medium.history().len(), next_file());
    medium.stall();
    stream.send((put_head("", new.len()) + &new).as_bytes());
    lab.until(|| medium.outstanding() == 1);
    medium.resume();
    lab.until(|| medium.history().len() >= before + count || stream.has_ended());
    medium.outstanding() == 1
}

#[test]
fn a_change_with_nowhere_to_save_is_refused_unless_it_is_not_to_be_saved() {
    let mut setup = Setup::standard(3, MANAGEMENT);
    setup.store = None;
    let (lab, _) = start(setup);
    let client = Client::new(&lab, 50);
    let new = standard().replace("allow_any_host = true", "allowed_hosts = []");
    let assert_refused = |query| {
        let (code, reply) = client.put(query, &new);
        assert!(code == 409 && reply["error"] == "cannot_save", "{reply}");
        assert!(reply["cure"].to_string().contains("--no-save"));
    };
    ["", "?force", "?dry_run"]
        .into_iter()
        .for_each(assert_refused);
    assert_eq!(*lab.control().config(), parse(&standard()));

    assert_eq!(client.put("?no_save", &new).1["unsaved"], true);
    assert_eq!(*lab.control().config(), parse(&new));
    assert_refused("");
    assert_eq!(client.put("", &standard()).1["unsaved"], false);
}

#[test]
fn a_change_that_is_not_to_be_saved_is_saved_when_it_is_applied_again() {
    let (lab, medium) = start_on_medium();
    let client = Client::new(&lab, 50);
    for (query, lasting) in [("?no_save", boot_file()), ("", next_file())] {
        let (code, reply) = client.put(query, &next_file());
        assert!(code == 200 && reply["unsaved"] == !query.is_empty());
        assert_eq!(*lab.control().config(), parse(&next_file()));
        assert_eq!(next_boot(&medium, &boot_file()), parse(&lasting));
    }
}

#[test]
fn a_change_that_finds_no_memory_is_not_saved() {
    let (lab, medium) = start_on_medium();
    let _hoard = erdma::Memory::allocate_runs(&lab.adapter, 200 << 20).unwrap();
    let large = next_file().replace("8MiB", "100MiB");
    let (code, reply) = Client::new(&lab, 50).put("", &large);
    assert!(
        code == 422 && reply.to_string().contains("too little memory"),
        "{reply}"
    );
    assert_eq!(next_boot(&medium, &boot_file()), parse(&boot_file()));
}

#[test]
fn a_save_that_fails_at_any_request_changes_nothing() {
    let mut new_ones_undone = 0;
    for count in 0.. {
        let (lab, medium) = start_on_medium();
        let (client, before) = (Client::new(&lab, 50), lab.holdings());
        let stream = client.connect(PORT).unwrap();
        if !save_as_far_as(&lab, &medium, &stream, count) {
            break;
        }
        let finished = medium.history().len();
        medium.fail(Some(DriveError::Failed));
        lab.until(|| medium.history().len() > finished);
        medium.fail(None);
        new_ones_undone += usize::from(next_boot(&medium, &boot_file()) == parse(&next_file()));

        let answer = Answer::parse(stream.receive_to_end());
        openapi::check_reply("PUT /api/v1/config", &answer);
        assert_eq!(answer.json()["error"], "save_failed", "request {count}");
        assert_eq!(*lab.control().config(), parse(&boot_file()));
        assert_eq!(next_boot(&medium, &boot_file()), parse(&boot_file()));
        assert_eq!(client.status()["configuration"]["unsaved"], false);
        assert_eq!(lab.holdings(), before);
        assert_eq!(client.put("", &next_file()).0, 200);
    }
    assert!(new_ones_undone > 0, "no failure came after the first copy");
}

#[test]
fn a_save_that_cannot_be_undone_yet_is_reported_and_undone_later() {
    for hangs in [false, true] {
        let (lab, medium) = start_on_medium();
        let client = Client::new(&lab, 50);
        let stream = client.connect(PORT).unwrap();
        assert!(save_as_far_as(&lab, &medium, &stream, 3));
        match hangs {
            true => medium.stall(),
            false => medium.fail(Some(DriveError::Failed)),
        }
        assert_eq!(next_boot(&medium, &boot_file()), parse(&next_file()));
        while !stream.has_ended() {
            lab.pass(seconds(1));
        }
        let answer = Answer::parse(stream.receive());
        openapi::check_reply("PUT /api/v1/config", &answer);
        assert_eq!(answer.json()["error"], "save_in_doubt");
        assert_eq!(*lab.control().config(), parse(&boot_file()));
        assert_eq!(client.status()["configuration"]["unsaved"], true);
        // A host can still be shut out at once.
        assert_eq!(client.put("?no_save", &admitting("")).0, 200);

        medium.fail(None);
        medium.resume();
        lab.pass(seconds(12));
        assert_eq!(next_boot(&medium, &boot_file()), parse(&boot_file()));
        assert_eq!(client.put("?no_save", &boot_file()).1["unsaved"], false);
    }
}

#[test]
fn the_way_back_from_a_lost_token_changes_only_the_token() {
    let (lab, medium) = start_on_medium();
    let saved = next_file().replace(".10/", ".11/") + "\n[polling]\nspin = true";
    let lost = saved.replace(TOKEN, "the-token-that-is-lost");
    assert_eq!(Client::new(&lab, 50).put("", &lost).0, 200);
    let [edited, expected] =
        [boot_file(), saved].map(|it| it.replace(TOKEN, "a-token-that-is-new"));
    assert_eq!(next_boot(&medium, &edited), parse(&expected));
}

#[test]
fn the_power_button_waits_for_a_save() {
    let (lab, medium) = start_on_medium();
    let client = Client::new(&lab, 50);
    let stream = client.connect(PORT).unwrap();
    assert!(save_as_far_as(&lab, &medium, &stream, 0));
    medium.stall();
    lab.control().shut_down();
    lab.pass(seconds(5));
    assert_ne!(lab.control().state(), kernel::State::Down);

    medium.resume();
    lab.until(|| lab.control().state() == kernel::State::Down);
    assert_eq!(next_boot(&medium, &boot_file()), parse(&next_file()));
}

fn with_state(file: &str, serial: &str) -> String {
    format!("{file}\n[state]\ndrive = '{serial}'")
}

#[test]
fn a_new_state_drive_must_be_there_and_not_exported() {
    let (lab, medium) = start_on_medium();
    let client = Client::new(&lab, 50);
    let exporting = boot_file() + "namespace = [{ id = 1, drive = 'FULL' }]";
    assert_eq!(client.put("", &exporting).0, 200);
    for (serial, words) in [("BASlC", "is missing"), ("FULL", "is exported")] {
        let (code, reply) = client.put("?force", &with_state(&boot_file(), serial));
        assert!(code == 422 && reply.to_string().contains(words), "{reply}");
    }
    assert_eq!(next_boot(&medium, &boot_file()), parse(&exporting));
    assert_eq!(client.put("", &with_state(&exporting, "BASIC")).0, 200);
}

#[test]
fn a_state_drive_that_does_not_open_can_be_given_up() {
    let used = SimulatedDrive::basic();
    used.preload(1, 0, &[1; 512]);
    for others in [&[&used][..], &[]] {
        let (lab, medium) = start_on_medium();
        let moved = with_state(&boot_file(), "BASIC");
        assert_eq!(Client::new(&lab, 50).put("", &moved).0, 200);

        let lab = boot_from(&medium, others);
        let client = Client::new(&lab, 50);
        // The drive would overrule this change if it came back.
        let (_, reply) = client.put("?force", &with_state(&next_file(), "BASIC"));
        assert_eq!(reply["error"], "cannot_save", "{reply}");
        assert!(
            reply["cure"]
                .to_string()
                .contains("remove or change [state]")
        );
        let may_hold_fences = others.is_empty();
        if may_hold_fences {
            let (code, reply) = client.put("", &next_file());
            assert!(
                code == 409 && reply.to_string().contains("given up"),
                "{reply}"
            );
        }
        let (code, reply) = client.put(if may_hold_fences { "?force" } else { "" }, &next_file());
        assert!(code == 200 && reply["cannot_save"].is_null(), "{reply}");
        assert_eq!(
            *boot_from(&medium, others).control().config(),
            parse(&next_file())
        );
    }
}

/// A medium on which a release without lineages saved `text`, under the boot file `ancestor`.
fn medium_without_lineage(text: &str, ancestor: &str) -> SimulatedDrive {
    let checked = [
        &[1, 0, 0, 0][..],
        &7u64.to_le_bytes(),
        &(text.len() as u64).to_le_bytes(),
        &Sha256::digest(ancestor),
        text.as_bytes(),
    ]
    .concat();
    let checksum = crc32fast::hash(&checked).to_le_bytes();
    let mut slot = [b"PolluxCS", &checksum[..], &checked].concat();
    slot.resize(BLOCK, 0);
    let medium = new_medium();
    medium.preload(1, 1, &slot);
    medium
}

#[test]
fn the_first_boot_saves_a_lineage_so_that_a_new_token_keeps_what_is_served() {
    let medium = medium_without_lineage(&next_file(), &boot_file());
    let lab = boot_from(&medium, &[]);
    lab.pass(seconds(3));
    let status = Client::new(&lab, 50).status();
    assert_eq!(status["configuration"]["unsaved"], false);
    let [edited, expected] =
        [boot_file(), next_file()].map(|it| it.replace(TOKEN, "a-token-that-is-new"));
    assert_eq!(next_boot(&medium, &edited), parse(&expected));
}

#[test]
fn under_an_edited_boot_file_only_apply_saves_a_lineage() {
    let medium = medium_without_lineage(&next_file(), "# An earlier file.");
    let before = area_on(&medium);
    let lab = boot_from(&medium, &[]);
    lab.pass(seconds(3));
    assert!(area_on(&medium) == before);
    let running = lab.control().config().to_string();
    assert_eq!(Client::new(&lab, 50).put("", &running).0, 200);
    assert!(String::from_utf8_lossy(&area_on(&medium)).contains("# pollux.toml had:"));
}

#[test]
fn a_boot_file_without_the_tls_keys_has_the_lineage_that_it_always_had() {
    let (lab, medium) = start_on_medium();
    assert_eq!(Client::new(&lab, 50).put("", &next_file()).0, 200);
    let table = "\n[management]\nservice = 8080\ntoken = \"<unchanged>\"\n";
    let digest = u64::from_be_bytes(*Sha256::digest(table).first_chunk().unwrap());
    let saved = String::from_utf8_lossy(&area_on(&medium)).into_owned();
    assert!(saved.contains(&format!(" management={digest:016x} ")));
}

#[test]
fn an_edited_boot_file_turns_tls_off_and_brings_no_token_back() {
    let (lab, medium) = start_on_medium();
    let saved = next_file().replace(TOKEN, "s3cret-token-that-is-next");
    assert_eq!(Client::new(&lab, 50).put("", &saved).0, 200);
    let [edited, expected] =
        [boot_file(), saved].map(|it| it.replace("[management]", "[management]\ntls = false"));
    assert_eq!(next_boot(&medium, &edited), parse(&expected));
}
