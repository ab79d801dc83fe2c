//! What reaches the management service: a request's head, a file that is applied, and the saved
//! area as a boot finds it. The first byte picks one.

use kernel::config::Config;
use kernel::mgmt::testing;
use kernel::store::{self, AREA_SIZE, Boot};
use sha2::{Digest, Sha256};

use crate::input::{Input, chunk};

const TOKEN: &str = "s3cret-token-of-the-fuzzer";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
const BOOT_FILE: &[u8] =
    b"management.token = 'boot'\nsubsystem = [{ nqn = 'boot', allow_any_host = true }]";

/// The places that `docs/internals/store.md` gives.
const SLOTS: [usize; 2] = [4096, 4096 + (1 << 20)];
const HEADER_SIZE: usize = 64;

pub fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    match input.byte() % 3 {
        0 => request(input.0),
        1 => successor(input.0),
        _ => area(input),
    }
}

/// Only the token opens a route, and the head ends where it does however the bytes arrive.
fn request(bytes: &[u8]) -> bool {
    let Some((size, is_admitted)) = testing::route(bytes, TOKEN) else {
        return false;
    };
    let head = &bytes[..size];
    assert_eq!(testing::route(head, TOKEN), Some((size, is_admitted)));
    assert_eq!(testing::route(&head[..size - 1], TOKEN), None);
    assert!(!is_admitted || String::from_utf8_lossy(head).contains(TOKEN));
    is_admitted
}

fn running() -> Config {
    let file = format!(
        "[[subsystem]]\nnqn = 'disks'\nallowed_hosts = ['db1']\n\
         ana_group = [{{ id = 2 }}]\nnamespace = [{{ id = 1, ram = '1M' }}, {{ id = 2, drive = 'A' }}]\n\
         [[host]]\nnqn = 'db1'\nkey = '{KEY}'\n[[referral]]\naddress = '192.0.2.11'\n\
         [management]\ntoken = '{TOKEN}'\n"
    );
    Config::parse(file.as_bytes()).expect("valid")
}

/// The difference is JSON without a secret, and what is read back means the same.
fn successor(file: &[u8]) -> bool {
    let old = running();
    let Ok(new) = old.parse_successor(file) else {
        return false;
    };
    let read_back = new.redacted().to_string();
    assert_eq!(new.parse_successor(read_back.as_bytes()).as_ref(), Ok(&new));
    let difference = testing::difference(&old, &new);
    let changes: Vec<serde_json::Value> = serde_json::from_str(&difference).expect("JSON");
    assert!(new != old || changes.is_empty(), "{difference}");
    for secret in [TOKEN, KEY] {
        // The file may have it as a name.
        assert!(!difference.contains(secret) || read_back.contains(secret));
    }
    true
}

/// A boot runs a whole record, or the boot file, or serves nothing. A record that descends from
/// another file keeps its subsystems and keys, and gets this file's token.
fn area(mut input: Input<'_>) -> bool {
    let repairs = input.byte();
    let mut area = vec![0; AREA_SIZE];
    let label = input.chunk();
    area[..label.len()].copy_from_slice(label);
    let (mut candidates, mut of_other_files) = (Vec::new(), Vec::new());
    for (number, start) in SLOTS.into_iter().enumerate() {
        let (slot, given) = (&mut area[start..][..1 << 20], input.chunk());
        slot[..given.len()].copy_from_slice(given);
        // No fuzzer finds a checksum by itself.
        if repairs >> number & 1 == 1 {
            let length = given.len().saturating_sub(HEADER_SIZE);
            slot[24..32].copy_from_slice(&(length as u64).to_le_bytes());
            let checksum = crc32fast::hash(&slot[12..HEADER_SIZE + length]);
            slot[8..12].copy_from_slice(&checksum.to_le_bytes());
        }
        let config = text_of(slot).and_then(|text| Config::parse(text).ok());
        match slot[32..HEADER_SIZE] == Sha256::digest(BOOT_FILE)[..] {
            true => candidates.extend(config),
            false => of_other_files.extend(config),
        }
    }
    let boot = Boot::choose(BOOT_FILE, Some(&area)).expect("the boot file is good");
    let mut file = Config::parse(BOOT_FILE).expect("valid");
    let token = |config: &Config| config.management.clone().map(|it| it.token);
    let is_merged = |saved: &Config| {
        (&saved.subsystems, &saved.hosts) == (&boot.config.subsystems, &boot.config.hosts)
            && token(&boot.config) == token(&file)
    };
    let is_saved = candidates.contains(&boot.config) || of_other_files.iter().any(is_merged);
    if !is_saved && boot.config != file {
        file.subsystems.clear();
        assert_eq!(boot.config, file);
    }
    is_saved
}

fn text_of(slot: &[u8]) -> Option<&[u8]> {
    let length = usize::from_le_bytes(*slot[24..].first_chunk()?);
    let record = slot.get(..length.checked_add(HEADER_SIZE)?)?;
    let is_whole = record[8..12] == crc32fast::hash(&record[12..]).to_le_bytes();
    is_whole.then_some(&record[HEADER_SIZE..])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let credentials = format!("Host: pollux\r\nAuthorization: Bearer {TOKEN}\r\n");
    let upload = "Content-Length: 5\r\nExpect: 100-continue\r\n\r\na = 1";
    let read_back = running().redacted().to_string();
    let changed = read_back.replace("1MiB", "2MiB").replace("4420", "4421");
    let slot = |generation: u64, text: &str| {
        let start = b"PolluxCS\0\0\0\0\x01\0\0\0";
        let (generation, ancestor) = (generation.to_le_bytes(), Sha256::digest(BOOT_FILE));
        chunk(&[start, &generation[..], &[0; 8], &ancestor, text.as_bytes()].concat())
    };
    let area = [
        vec![2, 0b11],
        chunk(&store::label([1; 16], 4096)),
        slot(2, "polling.spin = true"),
        slot(1, "pool.max = '8M'"),
    ];
    vec![
        format!("\0GET /api/v1/status HTTP/1.1\r\n{credentials}\r\n").into(),
        format!("\0HEAD /metrics HTTP/1.0\r\n{credentials}Transfer-Encoding: chunked\r\n\r\n")
            .into(),
        format!("\0PUT /api/v1/config?dry_run&force=1 HTTP/1.1\r\n{credentials}{upload}").into(),
        format!("\x01{read_back}").into(),
        format!("\x01{changed}").into(),
        area.concat(),
    ]
}
