//! The server's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub(super) const USAGE: &str = "usage: erdma-model [--roce] [--msix-optional] --function SOCKET,MAC [--[dead-]function SOCKET,MAC]...";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct FunctionArg {
    pub socket: PathBuf,
    pub mac: [u8; 6],
    pub is_dead: bool,
}

pub(super) fn parse(args: impl IntoIterator<Item = OsString>) -> Result<Vec<FunctionArg>, String> {
    let mut args = args.into_iter();
    let mut functions = Vec::<FunctionArg>::new();
    while let Some(flag) = args.next() {
        let is_dead = flag == "--dead-function";
        if flag != "--function" && !is_dead {
            return Err(format!("unknown argument {flag:?}"));
        }
        let value = args.next().ok_or("--function needs a value")?;
        let function = parse_function(&value, is_dead).ok_or_else(|| {
            format!("{value:?} is not a socket path, a comma and a MAC like 52:54:00:12:34:56")
        })?;
        if functions
            .iter()
            .any(|other| (other.mac, other.is_dead) == (function.mac, is_dead))
        {
            return Err(format!(
                "{value:?} repeats a MAC; give each function its own"
            ));
        }
        functions.push(function);
    }
    if functions.is_empty() {
        return Err("there is no function to serve".into());
    }
    Ok(functions)
}

/// Splits at the last comma, since a path may hold commas too.
fn parse_function(value: &OsStr, is_dead: bool) -> Option<FunctionArg> {
    let mut parts = value.as_bytes().rsplitn(2, |&byte| byte == b',');
    let mac = parse_mac(str::from_utf8(parts.next()?).ok()?)?;
    let socket = OsStr::from_bytes(parts.next().filter(|path| !path.is_empty())?).into();
    Some(FunctionArg {
        socket,
        mac,
        is_dead,
    })
}

fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let octet = |digits: &str| {
        let well_formed = digits.len() == 2 && digits.bytes().all(|d| d.is_ascii_hexdigit());
        u8::from_str_radix(digits, 16).ok().filter(|_| well_formed)
    };
    let octets: Vec<u8> = text.split(':').map(octet).collect::<Option<_>>()?;
    octets.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> Result<Vec<FunctionArg>, String> {
        parse(line.split_whitespace().map(OsString::from))
    }

    #[test]
    fn a_path_may_hold_commas() {
        let socket = "a,b.sock".into();
        let mac = [0x52, 0x54, 0, 0x12, 0xab, 0xcd];
        let parsed = parse_line("--function a,b.sock,52:54:00:12:AB:cd");
        assert_eq!(
            parsed,
            Ok(vec![FunctionArg {
                socket,
                mac,
                is_dead: false
            }])
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (line, complaint) in [
            ("", "no function"),
            ("--fun", "unknown argument"),
            ("--function", "needs a value"),
            ("--function a", "is not a socket path"),
            ("--function ,02:00:00:00:00:01", "is not a socket path"),
            ("--function a,02:00:00:00:00", "is not a socket path"),
            ("--function a,02:00:00:00:00:+1", "is not a socket path"),
            (
                "--function a,02:00:00:00:00:01 --function b,02:00:00:00:00:01",
                "repeats a MAC",
            ),
        ] {
            let error = parse_line(line).unwrap_err();
            assert!(error.contains(complaint), "{line}: {error}");
        }
    }
}
