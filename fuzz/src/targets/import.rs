//! A file that `nvmetcli` saved. What is converted must print as a valid configuration, whatever
//! text the notes in its comments quote.

use kernel::config::Config;

pub fn run(file: &[u8]) -> bool {
    let mappings = ["/dev/nvme0n1=S4EW".parse().expect("well formed")];
    let Ok(import) = nvmet_import::convert(file, &mappings, None) else {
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
    vec![include_bytes!("../../../cli/import/sample.json").into()]
}
