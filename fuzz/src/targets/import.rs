//! A file that `nvmetcli` saved. What is converted must print as a valid configuration, whatever
//! text the notes in its comments quote.

use kernel::config::Config;

/// What follows this byte is an exported keyring.
const BETWEEN: u8 = 0x1c;

pub fn run(file: &[u8]) -> bool {
    let mappings = ["/dev/nvme0n1=S4EW".parse().expect("well formed")];
    let mut parts = file.splitn(2, |&byte| byte == BETWEEN);
    let (file, keys) = (parts.next().unwrap_or_default(), parts.next());
    let keyring = keys.and_then(|it| nvmet_import::Keyring::parse(it).ok());
    let Ok(import) = nvmet_import::convert(file, &mappings, None, keyring.as_ref()) else {
        return false;
    };
    let printed = import.to_string();
    let config = Config::parse(printed.as_bytes()).unwrap_or_else(|e| panic!("{e}: {printed}"));
    let notes = printed
        .strip_suffix(&config.to_string())
        .expect("canonical");
    assert!(
        notes
            .lines()
            .all(|line| line.is_empty() || line.starts_with('#'))
    );
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let secure =
        br#"{"subsystems": [{"nqn": "b", "attr": {"allow_any_host": "1"}}], "ports": [{"portid": 1,
        "addr": {"trtype": "tcp", "traddr": "0.0.0.0", "trsvcid": "4420", "tsas": "tls1.3"},
        "subsystems": ["b"]}]}"#;
    let key = b"NVMe0R01 a b NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    vec![
        include_bytes!("../../../cli/import/sample.json").into(),
        [&secure[..], key].join(&BETWEEN),
    ]
}
