//! The configuration file. What parses must print in a form that parses to the same value, and an
//! error must name a line that exists.

use kernel::config::Config;

pub fn run(file: &[u8]) -> bool {
    match Config::parse(file) {
        Ok(config) => {
            let canonical = config.to_string();
            let again = Config::parse(canonical.as_bytes());
            assert_eq!(again.as_ref(), Ok(&config), "{canonical}");
            true
        }
        Err(error) => {
            let breaks = file.iter().filter(|byte| b"\r\n".contains(byte)).count();
            assert!(
                error
                    .line
                    .is_none_or(|line| (1..=breaks + 1).contains(&line))
            );
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            false
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file = r#"
[network]
address = "192.0.2.10/24"
gateway = "192.0.2.1"
mac = "52:54:00:12:34:56"
[[port]]
[[port]]
transport = "tcp"
service = 4421
[[subsystem]]
nqn = "nqn.2026-12.example:disks"
allowed_hosts = ["nqn.2026-12.example:db1"]
controller_ids = [1, 1000]
ana_group = [{ id = 2, state = "inaccessible" }]
[[subsystem.namespace]]
id = 1
drive = "S4EW"
max_iops = 1000
max_bandwidth = "10MiB"
[[subsystem.namespace]]
id = 2
ram = "1MiB"
block_size = 512
uuid = "0a1b2c3d-0000-4000-8000-00000000000f"
[[host]]
nqn = "nqn.2026-12.example:db1"
key = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:"
[[referral]]
address = "192.0.2.11"
[management]
service = 8080
token = "0123456789abcdef0123456789abcdef"
"#;
    // The canonical form spells out every key that has a default.
    let canonical = Config::parse(file.as_bytes()).expect("valid").to_string();
    let with_certificate = concat!(
        "[management]\ntoken = 't'\ntls = false\ncertificate = '''",
        include_str!("../../../kernel/tests/appliance/management/shelf.pem"),
        "'''\nprivate_key = '''",
        include_str!("../../../kernel/tests/appliance/management/shelf.key"),
        "'''",
    );
    let wide = "\u{feff}".encode_utf16().chain(file.encode_utf16());
    vec![
        file.into(),
        canonical.into(),
        with_certificate.into(),
        wide.flat_map(u16::to_le_bytes).collect(),
    ]
}
