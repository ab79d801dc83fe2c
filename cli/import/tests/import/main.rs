//! A saved file, and changes to it that must be carried over, named, left out or refused.

mod access;
mod carried;
mod drives;
mod ports;

use anyhow::Result;
use nvmet_import::{Import, Mapping, convert};
use serde_json::Value;

const SAMPLE: &str = include_str!("../../sample.json");
const MAP: &str = "/dev/nvme0n1=S4EW";
const NAMESPACE: &str = "/subsystems/0/namespaces/0";
const DEVICE: &str = "/subsystems/0/namespaces/0/device";
const KEY: &str = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

fn import(file: &[u8], maps: &[&str]) -> Result<Import> {
    import_at(file, maps, None)
}

fn import_at(file: &[u8], maps: &[&str], address: Option<&str>) -> Result<Import> {
    let mappings: Vec<Mapping> = maps.iter().map(|map| map.parse().unwrap()).collect();
    convert(file, &mappings, address.map(|it| it.parse().unwrap()), None)
}

/// The sample, with `key` of the object at `pointer` set to `value`.
fn with(pointer: &str, key: &str, value: Value) -> Vec<u8> {
    let mut file: Value = serde_json::from_str(SAMPLE).unwrap();
    file.pointer_mut(pointer).unwrap()[key] = value;
    file.to_string().into_bytes()
}

/// Checks that there is one line for each of `words`, in order, which has them.
#[track_caller]
fn assert_says(lines: &[String], words: &[&str]) {
    let agree = lines.iter().zip(words).all(|(line, it)| line.contains(it));
    assert!(
        agree && lines.len() == words.len(),
        "expected {words:?} in {lines:#?}"
    );
}
