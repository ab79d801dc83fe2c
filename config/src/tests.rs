//! Files as people write them, and what each must give.

use alloc::{format, string::String, string::ToString, vec, vec::Vec};
use fastrand::Rng;

use super::*;

const FULL: &str = r#"[network]
address = "192.0.2.10/24"
gateway = "192.0.2.1"
mac = "52:54:00:ab:cd:0f"

[[port]]
transport = "rdma"
service = 4421

[[subsystem]]
nqn = "nqn.2026-12.example:one"
allowed_hosts = ["nqn.2026-12.example:db1", "nqn.2026-12.example:db2"]
controller_ids = [7, 1000]
serial = "12345"
model = "A \"model\""
shared = false

[[subsystem.ana_group]]
id = 5
state = "non-optimized"

[[subsystem.namespace]]
id = 1
drive = "S4EWNX0R123456"
drive_namespace = 2
read_only = true
write_back = false
uuid = "0a1b2c3d-0000-4000-8000-00000000000f"
nguid = "ffffffff-0000-4000-8000-000000000001"
ana_group = 5
max_iops = 900
max_bandwidth = "3MiB"

[[subsystem.namespace]]
id = 2
ram = "64MiB"
block_size = 4096
read_only = false
write_back = true
ana_group = 1

[[host]]
nqn = "nqn.2026-12.example:db1"
key = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:"
controller_key = "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:"
hash = "sha384"
dh_group = "none"

[[referral]]
address = "192.0.2.11"
transport = "rdma"
service = 4420

[pool]
unit = "1MiB"
min = "0"
max = "1536MiB"
in_capsule = "8KiB"

[polling]
spin = true

[management]
service = 8081
token = "s3cret-of-16-chr"

[state]
drive = "STATE 1"
"#;

fn parse(text: &str) -> Config {
    Config::parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn refusal(text: &str) -> String {
    Config::parse(text.as_bytes()).expect_err(text).to_string()
}

fn edited(from: &str, to: &str) -> String {
    assert!(FULL.contains(from), "{from}");
    FULL.replacen(from, to, 1)
}

#[test]
fn every_key_reaches_its_field() {
    let config = parse(FULL);
    assert_eq!(config.to_string(), FULL);
    assert_eq!(config.network.mac, Some([0x52, 0x54, 0, 0xab, 0xcd, 0x0f]));
    let [drive, ram] = &config.subsystems[0].namespaces[..] else {
        panic!("{config}")
    };
    assert_eq!(drive.uuid.unwrap()[..4], [0x0a, 0x1b, 0x2c, 0x3d]);
    assert_eq!((drive.read_only, drive.write_back), (true, false));
    assert_eq!(
        ram.backing,
        Backing::Ram {
            size: 64 << 20,
            block_size: 4096
        }
    );
    assert_eq!(
        config.pool,
        Pool {
            unit: 1 << 20,
            min: 0,
            max: 1536 << 20,
            in_capsule: 8192
        }
    );
}

#[test]
fn defaults_are_filled_in() {
    let config = parse("");
    assert_eq!(config.network.address, Address::Dhcp);
    assert_eq!(
        config.ports,
        [Port {
            transport: Transport::Rdma,
            service: 4420,
            tls: crate::Flag(false),
            subsystems: None,
        }]
    );
    assert_eq!(
        config.pool,
        Pool {
            unit: 2 << 20,
            min: 4 << 20,
            max: 256 << 20,
            in_capsule: 16 << 20
        }
    );
    assert!(config.subsystems.is_empty() && !config.polling.spin);

    let smallest = parse("pool.max = '1M'").pool;
    assert_eq!((smallest.unit, smallest.min), (1 << 20, 1 << 20));
    assert_eq!(parse("pool.min = '1G'").pool.max, 1 << 30);

    let subsystem = &parse("[[subsystem]]\nnqn = 'foobar'\nallowed_hosts = []").subsystems[0];
    assert_eq!(
        subsystem.serial, "85944171f73967e8",
        "FNV-1a's published test vector"
    );
    assert_eq!(subsystem.controller_ids, 1..=0xffef);
    assert!(!subsystem.allow_any_host);
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    let mut files = vec![
        windows.clone().into_bytes(),
        FULL.replace('\n', "\r").into_bytes(),
        [b"# caf\xe9\n", FULL.as_bytes(), b"\x1a\0\0"].concat(),
    ];
    for text in [&windows, FULL] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            files.push(text.encode_utf16().flat_map(order).collect());
        }
    }
    for file in files {
        assert_eq!(Config::parse(&file), Ok(parse(FULL)));
    }
    assert!(Config::parse(&[0; 512]).is_err());
    assert!(Config::parse(b"[[subsystem]]\nnqn = 'caf\xe9'\nallowed_hosts = []").is_err());
}

#[test]
fn spellings_make_no_difference() {
    for (clean, typed) in [
        ("64MiB", "64M"),
        ("64MiB", "64 MiB"),
        ("64MiB", " 64mib "),
        ("64MiB", "64MB"),
        ("\"64MiB\"", "67_108_864"),
        ("1536MiB", "1.5G"),
        ("0a1b2c3d", "0A1B2C3D"),
        ("ffffffff-0000-4000-8000-", "ffffffff000040008000"),
        ("S4EWNX0R123456", "  S4EWNX0R123456      "),
        ("\"12345\"", "12345"),
        ("4421", "\" 4421\""),
        ("[7, 1000]", "['7', 0x3e8]"),
        ("= 4096", "= '4K'"),
        ("spin = true", "spin = 'True'"),
        ("rdma", "RDMA"),
        ("sha384", "SHA-384"),
        ("non-optimized", "Non_Optimized"),
        ("\"3MiB", "\"3 MB/s"),
        ("52:54:00:ab:cd:0f", "52-54-00-AB-CD-0F"),
    ] {
        assert_eq!(parse(&edited(clean, typed)), parse(FULL), "{typed}");
    }
}

#[test]
fn doubtful_sizes_are_refused() {
    for text in [
        "",
        "M",
        "-1M",
        "1,5G",
        "1.000M",
        "0.1K",
        "1e3",
        "64X",
        "16777216T",
        "1.2.5G",
    ] {
        assert_eq!(Size::parse(text), None, "{text}");
    }
}

#[test]
fn mistakes_get_their_line_cause_and_cure() {
    let second_ram = "ram = \"64MiB\"\nblock_size = 4096";
    for (clean, typed, line, words) in [
        ("gateway", "gatway", 3, "did you mean `gateway`?"),
        ("[pool]", "[Pool]", 54, "did you mean `pool`?"),
        (
            "spin",
            "read_only",
            61,
            "move it under [[subsystem.namespace]]",
        ),
        (
            "spin",
            "\"\\u001b[2J\"",
            61,
            "\\u{1b}[2J\"; the keys here are spin",
        ),
        ("[[port]]", "[port]", 6, "write it as [[port]]"),
        ("[pool]", "[[pool]]", 54, "write it as [pool]"),
        ("[pool]", "[network]", 54, "each [table] once"),
        ("\"rdma\"", "“rdma”", 7, "curly quotes"),
        ("\"64MiB\"", "64MiB", 36, "in quotes"),
        ("[network]", "```toml", 1, "backticks"),
        ("10/24", "10", 2, "prefix length"),
        ("10/24", "255/24", 2, "a host's IPv4 address"),
        (
            "192.0.2.1\"",
            "192.0.3.1\"",
            3,
            "on the subnet of 192.0.2.10/24",
        ),
        ("192.0.2.10/24", "DHCP", 3, "comes from DHCP"),
        (":0f", "", 4, "a card's address"),
        ("4421", "65536", 8, "from 1 to 65535"),
        ("4421", "1\n[[port]]\nservice = 1", 10, "already on line 8"),
        ("rdma", "fc", 7, "write \"rdma\" or \"tcp\""),
        ("4421", "1\ntls = true", 9, "RDMA cannot use TLS"),
        (
            "2026-12.example:one",
            "2014-08.org.nvmexpress.discovery",
            11,
            "discovery",
        ),
        (":one", ":o\u{200b}ne", 11, "invisible"),
        ("db2", "db1", 12, "host is already on line 12"),
        ("allowed_hosts", "# ", 10, "which hosts may connect"),
        ("serial", "allow_any_host = true #", 14, "contradicts"),
        ("[7, 1000]", "[7, 6]", 13, "lowest id"),
        ("52:54:00:ab", "01:00:5e:ab", 4, "a card's address"),
        (
            "block_size = 4096",
            "uuid = 'ffffffff-0000-4000-8000-000000000001'",
            37,
            "nguid",
        ),
        ("1000]", "65520]", 13, "from 1 to 65519"),
        ("12345", "123456789012345678901", 14, "1 to 20"),
        ("id = 2", "id = 1", 35, "already on line 23"),
        ("id = 2", "", 34, "has no `id`"),
        ("S4EWNX0R123456", "/dev/sda", 24, "serial number"),
        (
            "drive_namespace = 2",
            "block_size = 512",
            25,
            "does not apply",
        ),
        ("drive_namespace = 2", "ram = 512", 25, "both"),
        (second_ram, "", 34, "neither"),
        (
            second_ram,
            "drive = 'A'\n[[subsystem.namespace]]\nid = 3\ndrive = 'A'\ndrive_namespace = 1",
            39,
            "already on line 36",
        ),
        (
            second_ram,
            "drive = 'S4EWNX0R123456 '\ndrive_namespace = 2",
            36,
            "already on line 24",
        ),
        (
            "block_size = 4096",
            "uuid = '0A1B2C3D00004000800000000000000F'",
            37,
            "already on line 28",
        ),
        (
            "block_size = 4096",
            "uuid = '00000000000000000000000000000000'",
            37,
            "not all zero",
        ),
        ("id = 5", "id = 129", 19, "from 1 to 128"),
        ("non-optimized", "standby", 20, "one of \"optimized\", "),
        ("900", "0", 31, "from 1 to"),
        ("\"3MiB", "\"3Mb/s", 32, "bytes for each second"),
        ("\"3MiB", "\"1K", 32, "from 4KiB up"),
        ("AQEB", "AQEC", 44, "checksum"),
        ("\nkey =", "\n# key =", 42, "has no `key`"),
        ("8081", "4421", 64, "both have the port number"),
        ("token =", "# token =", 63, "has no `token`"),
        ("s3cret-of-16-chr", "", 65, "16 to 256"),
        ("s3cret-of-16-chr", UNCHANGED, 65, "none to keep"),
        ("STATE 1", " S4EWNX0R123456", 24, "also the one in [state]"),
        ("STATE 1", "/dev/vdb", 68, "serial number"),
        ("drive = \"STATE", "# ", 67, "has no `drive`"),
        ("4096", "1024", 37, "512 or 4096"),
        ("64MiB", "6KiB", 36, "multiple of 4096"),
        ("1536MiB", "512KiB", 57, "at least 1MiB"),
        ("\"0\"", "'2G'", 56, "`min` (2GiB) is above `max` (1536MiB)"),
    ] {
        let message = refusal(&edited(clean, typed));
        let right = message.starts_with(&format!("line {line}: ")) && message.contains(words);
        assert!(right, "{typed}: {message}");
    }
}

#[test]
fn a_subsystem_with_ana_groups_is_shared_unless_it_says_otherwise() {
    assert!(parse(&edited("shared = false", "")).subsystems[0].shared);
    assert!(!parse(FULL).subsystems[0].shared);
    assert!(!parse(&many(1, 1)).subsystems[0].shared);
}

fn holds_a_secret(text: &str) -> bool {
    ["AQEBAQEB", "AgICAgIC", "s3cret"]
        .iter()
        .any(|secret| text.contains(secret))
}

#[test]
fn what_is_read_back_has_no_secret_and_keeps_them_all() {
    let config = parse(FULL);
    let redacted = config.redacted().to_string();
    assert!(!holds_a_secret(&format!("{redacted} {config:?}")));
    assert_eq!(
        config.parse_successor(redacted.as_bytes()).as_ref(),
        Ok(&config)
    );

    let other_host = redacted.replace("db1\"\nkey", "db2\"\nkey");
    let error = config.parse_successor(other_host.as_bytes()).unwrap_err();
    assert_eq!(error.line, Some(44));
    assert!(error.cause.contains("none to keep"), "{error}");
}

#[test]
fn a_refusal_repeats_no_secret() {
    for (clean, typed) in [
        ("s3cret", "s3cret s3cret"),
        ("\"s3cret-of-16-chr\"", "s3cret"),
        ("8081", "'s3cret'"),
        ("token =", "s3cret ="),
        ("token = \"", "\"token s3cret\" = \""),
        ("sha384", "AQEBAQEB"),
        ("A \\\"model\\\"", "é dhhc-1:00:AQEBAQEB:"),
        ("A \\\"model\\\"", "é NVMeTLSkey-1:01:AQEBAQEB:"),
        ("AQEB", "AQEC"),
        ("hash = \"sha384\"", "hash = 'DHHC-1:00:AQEBAQEB:'"),
        ("hash =", "'DHHC-1:00:AQEBAQEB:' ="),
    ] {
        let message = refusal(&edited(clean, typed));
        assert!(!holds_a_secret(&message), "{message}");
    }
    for file in [
        "management = 's3cret'",
        "host = 's3cret'",
        "host = ['s3cret']",
    ] {
        assert!(!holds_a_secret(&refusal(file)), "{file}");
    }
}

#[test]
fn a_short_token_boots_but_is_neither_installed_nor_kept() {
    let short = edited("16-chr", "15-ch");
    let running = parse(&short);
    let kept = running.redacted().to_string();
    for refusal in [
        Config::parse_new(short.as_bytes()),
        running.parse_successor(short.as_bytes()),
        running.parse_successor(kept.as_bytes()),
    ] {
        let message = refusal.unwrap_err().to_string();
        assert!(message.starts_with("line 65: the token has fewer than 16"));
        assert!(message.contains("openssl rand") && !holds_a_secret(&message));
    }
    assert_eq!(Config::parse_new(FULL.as_bytes()), Ok(parse(FULL)));
    assert_eq!(running.parse_successor(FULL.as_bytes()), Ok(parse(FULL)));
}

#[test]
fn no_suggestion_is_far_off() {
    let namespace = "[[subsystem]]\nnqn = 'a'\nallowed_hosts = []\n[[subsystem.namespace]]";
    for (table, key, cure) in [
        (namespace, "length", "the keys here are id, drive, "),
        (namespace, "path", "the keys here are id, drive, "),
        (namespace, "ip", "the keys here are id, drive, "),
        (namespace, "readonly", "did you mean `read_only`?"),
        (namespace, "dirve", "did you mean `drive`?"),
        ("[network]", "speed", "the keys here are address, "),
        ("[network]", "adress", "did you mean `address`?"),
        ("[management]", "address", "the keys here are service, "),
        ("[management]", "key", "the keys here are service, "),
        ("[management]", "port", "the keys here are service, "),
        ("[management]", "Token", "did you mean `token`?"),
        ("[[port]]", "address", "the keys here are transport, "),
        ("", "token", "move it under [management]"),
        ("", "subsystems", "did you mean `subsystem`?"),
    ] {
        let error = Config::parse(format!("{table}\n{key} = 1").as_bytes()).unwrap_err();
        let is_right = error.cause.contains(key) && error.cure.starts_with(cure);
        assert!(is_right, "{error}");
    }
}

fn many(subsystems: usize, namespaces_each: usize) -> String {
    let namespace = |id| format!("[[subsystem.namespace]]\nid = {id}\nram = '1M'\n");
    let namespaces: String = (1..=namespaces_each).map(namespace).collect();
    let subsystem = |n| format!("[[subsystem]]\nnqn = 'n{n}'\nallow_any_host = true\n{namespaces}");
    (0..subsystems).map(subsystem).collect()
}

#[test]
fn limits_are_exact() {
    let largest = parse(&many(512, 4));
    assert_eq!(parse(&largest.to_string()), largest);
    assert!(refusal(&many(513, 0)).contains("more than 512 [[subsystem]]"));
    assert!(refusal(&many(3, 683)).contains("more than 2048 [[subsystem.namespace]]"));
    assert_eq!(parse(&"#".repeat(MAX_FILE_SIZE)), parse(""));
    assert!(refusal(&"#".repeat(MAX_FILE_SIZE + 1)).contains("larger than 1MiB"));
    assert!(refusal(&format!("a = [{}]", "1,".repeat(65_537))).contains("65536 values"));
    assert!(refusal(&"[[port]]\n".repeat(8193)).contains("8192 tables"));
}

#[test]
fn deep_nesting_fits_a_small_stack() {
    extern crate std;
    let nest = || {
        for level in ["[", "{a=", "[{a=", "[}", "{a.a.a.a.a.a.a.a.a=", "{a."] {
            for depth in [8, 9, 79, 50_000] {
                refusal(&format!("a = {}", level.repeat(depth)));
            }
        }
        assert!(refusal(&format!("a = {}", "[".repeat(9))).contains("8 levels of nesting"));
        assert!(refusal(&format!("[{}a]", "a.".repeat(9))).contains("8 dots"));
        refusal(&format!(
            "a = {}1{}",
            "{a.a.a.a.a.a.a.a.a=".repeat(8),
            "}".repeat(8)
        ));
    };
    let thread = std::thread::Builder::new().stack_size(48 << 10);
    thread.spawn(nest).unwrap().join().unwrap();
}

/// Replaces a few stretches of a good file with pieces that mean something to the parser.
fn mutant(rng: &mut Rng) -> Vec<u8> {
    const PIECES: [&str; 20] = [
        "",
        "0",
        "7",
        "99999999999",
        "-",
        ".",
        "\"",
        "\\\"",
        "\\\\",
        "\\n",
        "\\u001b",
        "\x1b",
        "é",
        "\u{202e}",
        " ",
        "\n",
        "#",
        "[",
        "{",
        "=",
    ];
    let mut file = Vec::from(FULL);
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..file.len() - 2);
        let piece = match rng.u8(..8) {
            0 => vec![rng.u8(..)],
            _ => rng.choice(PIECES).unwrap().into(),
        };
        file.splice(start..start + rng.usize(..3), piece);
    }
    file
}

#[test]
fn any_file_gives_a_clean_error_or_a_config_that_survives_printing() {
    let mut rng = Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..20_000 {
        match Config::parse(&mutant(&mut rng)) {
            Ok(config) => {
                assert_eq!(parse(&config.to_string()), config);
                accepted += 1;
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
    assert!(
        accepted > 500,
        "only {accepted} files reached the round trip"
    );
}

#[test]
fn sizes_survive_printing() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..1000 {
        let size = Size(rng.u64(..) >> rng.u32(..64) << rng.u32(..64));
        assert_eq!(Size::parse(&size.to_string()), Some(size));
    }
}

const LABELLED: &str = r#"[[volume_group]]
name = "vg0"
drives = ["A", "B"]

[[subsystem]]
nqn = "a"
allow_any_host = true
namespace = [
    { id = 1, drive = "C", partition = 2 },
    { id = 2, drive = "C", partition = "0A1B2C3D-0000-4000-8000-00000000000F" },
    { id = 3, volume = "vg0/db" },
    { id = 4, drive = "C", drive_namespace = 2 },
]
"#;

#[test]
fn partitions_and_volumes_survive_the_canonical_form() {
    let config = parse(LABELLED);
    assert_eq!(parse(&config.to_string()), config);
    let names = Vec::from_iter(config.namespaces().map(|it| it.backing.to_string()));
    let expected = [
        r#"partition 2 of drive "C""#,
        r#"partition 0a1b2c3d-0000-4000-8000-00000000000f of drive "C""#,
        r#"volume "vg0/db""#,
        r#"drive "C""#,
    ];
    assert_eq!(names, expected);
    let named = ["A", "C", "D"].map(|it| config.names_drive(it));
    assert_eq!(named, [true, true, false]);
}

#[test]
fn storage_that_overlaps_or_cannot_be_found_is_refused() {
    const LAST: &str = r#"drive = "C", drive_namespace = 2"#;
    for (from, to, words) in [
        (LAST, "drive = 'C'", "overlaps line 9"),
        (", partition = 2", "", "overlaps line 9"),
        (LAST, "drive = 'C', partition = '2'", "already on line 9"),
        (LAST, "volume = 'vg0/db'", "already on line 11"),
        (LAST, "drive = 'B'", "also in the volume group"),
        (
            LAST,
            "drive = 'B', partition = 1",
            "also in the volume group",
        ),
        (LAST, "volume = 'vg1/db'", "no volume group \"vg1\""),
        (LAST, "volume = '/dev/vg0/x'", "such as \"vg0/db\""),
        (LAST, "drive = 'D', size = '1GiB'", "remove it"),
        (
            LAST,
            "volume = 'vg0/x', drive = 'D'",
            "both `drive` and `volume`",
        ),
        (LAST, "volume = 'vg0/x', partition = 1", "does not apply"),
        (LAST, "ram = '1MiB', partition = 1", "does not apply"),
        ("partition = 2", "partition = 0", "from 1 to 1024"),
        (r#""A", "B""#, "", "list 1 to 64"),
        (r#""A", "B""#, "'A', 'A'", "already on line 3"),
        (
            "[[volume_group]]",
            "state.drive = 'A'\n[[volume_group]]",
            "[state]",
        ),
    ] {
        let said = refusal(&LABELLED.replacen(from, to, 1));
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_long_time_out_is_refused_where_hosts_fail_over() {
    let file = |shared| {
        format!(
            "drives.timeout = 300\nsubsystem = [{{ nqn = 'a', allowed_hosts = [], shared = {shared} }}]"
        )
    };
    let config = Config::parse(file(false).as_bytes()).unwrap();
    assert!(config.to_string().contains("[drives]\ntimeout = 300\n"));
    let error = Config::parse(file(true).as_bytes()).unwrap_err();
    assert!(error.line == Some(1) && error.cause.contains("failover"));
}

#[test]
fn networks_and_tls_survive_the_canonical_form_and_refuse_what_cannot_work() {
    const KEY: &str = "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    let file = format!(
        "[network]\naddress = '10.0.0.5/32'\ngateway = '10.1.0.1'\naddress6 = '2001:DB8::10/64'\n\
         gateway6 = 'fe80::1'\nvlan = 5\nmtu = 9000\n[[port]]\ntransport = 'tcp'\ntls = true\n\
         [[host]]\nnqn = 'h'\ntls_key = ['{KEY}', '{KEY}']\n[[referral]]\naddress = '2001:db8::11'\n\
         [management]\ntoken = 'a-token'\n[management.network]\nvlan = 6\n"
    );
    let config = parse(&file);
    assert_eq!(parse(&config.to_string()), config);
    let redacted = config.redacted().to_string();
    assert!(!redacted.contains(&KEY[16..40]) && config.discovery_port().is_none());
    for (from, to, words) in [
        ("vlan = 6", "vlan = 5", "the same card and VLAN"),
        ("vlan = 6", "vlan = 4095", "from 1 to 4094"),
        (
            "transport = 'tcp'\ntls = true",
            "",
            "cannot tag RDMA's frames",
        ),
        ("fe80::1", "2001:db9::1", "another host on the subnet"),
        ("fe80::1", "2001:db8::10", "another host on the subnet"),
        ("DB8::10/64", "DB8::10", "IPv6 address and prefix length"),
        ("address6 = '2001:DB8::10/64'", "", "`address6` is not"),
        ("'10.0.0.5/32'", "'none'", "the address is \"none\""),
        ("1:01:", "1:02:", "nvme gen-tls-key"),
        ("tls_key", "key", "starts with `DHHC-1:`"),
    ] {
        let error = Config::parse(file.replace(from, to).as_bytes()).unwrap_err();
        assert!(error.to_string().contains(words), "{to}: {error}");
    }
}

#[test]
fn the_adapter_table_is_printed_only_if_it_changes_a_guess() {
    let defaults = parse("adapter.retransmissions = 24").to_string();
    assert!(!defaults.contains("[adapter]"));
    let table = "[adapter]\nstart_delay_ms = 500\nflush_delay_us = 0\nretransmissions = 0\n\
                 delayed_acks = true\nbatch_receives = false\ninvalidate_keys = false\n\
                 watch_status = false\n";
    assert!(parse(table).to_string().ends_with(table));
    assert!(refusal("adapter.start_delay_ms = 2001").contains("2000"));
}
