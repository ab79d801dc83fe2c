//! The appliance's own checks, applied to the result and to its parts.

use anyhow::{Result, anyhow};
use config::{Config, Namespace};
use toml::{Table, toml};

/// An error names the setting at fault, as the user never sees the text that is parsed.
pub(crate) fn whole(ours: &Table) -> Result<Config> {
    let text = ours.to_string();
    Config::parse(text.as_bytes()).map_err(|error| {
        let line = error.line.and_then(|line| text.lines().nth(line - 1));
        let setting = match line.and_then(|line| line.split_once(" = ")) {
            Some((key @ ("key" | "controller_key" | "tls_key"), _)) => format!("its {key}"),
            _ => line.unwrap_or("the result").escape_debug().to_string(),
        };
        let cause = error.cause.split(" on line ").next().unwrap_or_default();
        let cause = cause.replace("is already", "is there twice");
        anyhow!("{}: {cause}; {}", setting.replace("\\\"", "\""), error.cure)
    })
}

pub(crate) fn host(table: Table) -> Result<Config> {
    whole(&toml! { host = [table] })
}

pub(crate) fn subsystem(table: Table) -> Result<Config> {
    whole(&toml! { subsystem = [table] })
}

pub(crate) fn namespace(table: Table, group: Option<Table>) -> Result<Namespace> {
    let groups = Vec::from_iter(group);
    let mut config = whole(&toml! {
        volume_group = groups

        [[subsystem]]
        nqn = "any"
        allowed_hosts = []
        namespace = [table]
    })?;
    Ok(config.subsystems[0].namespaces.remove(0))
}
