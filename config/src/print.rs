//! How a value of each type is spelt in the canonical form.

use alloc::{string::String, vec::Vec};
use core::fmt::{self, Display, Formatter};
use core::net::SocketAddr;
use core::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};
use nvmf::auth::{Group, Hash, Key};
use nvmf::{AnaState, Transport};
use uuid::Uuid;

use crate::{Address, Certificate, Nqns, Scheme, Size, Token};

/// A key's value, ready to be printed.
pub(crate) enum Printed<'a> {
    /// As TOML.
    Plain(&'a dyn Display),
    /// The text itself.
    Secret(&'a str),
    /// The same for a list.
    Secrets(&'a [String]),
}

/// Takes a key and its value.
pub(crate) type Visitor<'a> = &'a mut dyn FnMut(&'static str, Printed<'_>) -> fmt::Result;

/// A table. `table!` implements this.
pub(crate) trait Keys {
    fn header(&self) -> &'static str;
    /// Gives each key that has a value, in the order of their declaration.
    fn visit(&self, visit: Visitor<'_>) -> fmt::Result;
}

/// The type of a table's field.
pub(crate) trait Print {
    /// Gives the keys that the field stands for. Most have one, with the field's own name.
    fn print(&self, _field: &'static str, _visit: Visitor<'_>) -> fmt::Result {
        Ok(())
    }
}

/// A list may be long, so its items are [`Part`](crate::Part)s of their own.
impl<T> Print for Vec<T> {}

impl<T: Print> Print for Option<T> {
    fn print(&self, field: &'static str, visit: Visitor<'_>) -> fmt::Result {
        self.as_ref().map_or(Ok(()), |it| it.print(field, visit))
    }
}

macro_rules! print_as {
    ($($($type:ty),+ => |$value:ident| $printed:expr;)+) => {$($(
        impl Print for $type {
            fn print(&self, field: &'static str, visit: Visitor<'_>) -> fmt::Result {
                let $value = self;
                visit(field, $printed)
            }
        }
    )+)+};
}

print_as! {
    bool, u16, u32 => |it| Printed::Plain(it);
    // Every number of this width is a size.
    u64 => |it| Printed::Plain(&format_args!("\"{}\"", Size(*it)));
    RangeInclusive<u16> => |it| Printed::Plain(&format_args!("[{}, {}]", it.start(), it.end()));
    String => |it| Printed::Plain(&Quoted(it));
    (Ipv6Addr, u8) => |it| Printed::Plain(&format_args!("\"{}/{}\"", it.0, it.1));
    Address, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr => |it| Printed::Plain(&format_args!("\"{it}\""));
    AnaState, Group, Hash, Transport => |it| Printed::Plain(&Quoted(it.name()));
    [u8; 6] => |it| Printed::Plain(&mac(it));
    [u8; 16] => |it| Printed::Plain(&format_args!("\"{}\"", Uuid::from_bytes(*it)));
    Nqns => |it| Printed::Plain(&list(it.iter().map(String::as_str)));
    Key => |it| Printed::Secret(&it.reveal());
    Token => |it| Printed::Secret(it.reveal());
}

impl Print for crate::Keys {
    fn print(&self, field: &'static str, visit: Visitor<'_>) -> fmt::Result {
        match &self[..] {
            [] => Ok(()),
            [only] => only.print(field, visit),
            keys => {
                let texts = Vec::from_iter(keys.iter().map(Key::reveal));
                visit(field, Printed::Secrets(&texts))
            }
        }
    }
}

/// The default is left out. Saved configurations hold digests of boot files that never had the key.
impl Print for Scheme {
    fn print(&self, _: &'static str, visit: Visitor<'_>) -> fmt::Result {
        match self {
            Self::Https => Ok(()),
            Self::Http => false.print("tls", visit),
        }
    }
}

/// A switch that is off by default, and printed only when on, for the same reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag(pub bool);

impl Print for Flag {
    fn print(&self, field: &'static str, visit: Visitor<'_>) -> fmt::Result {
        self.0.then_some(true).print(field, visit)
    }
}

impl Print for Certificate {
    fn print(&self, field: &'static str, visit: Visitor<'_>) -> fmt::Result {
        self.chain.print(field, visit)?;
        visit("private_key", Printed::Secret(&self.private_key))
    }
}

/// Prints texts as a TOML array.
pub(crate) fn list<'a>(items: impl Iterator<Item = &'a str> + Clone) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("[")?;
        for (index, item) in items.clone().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { ", " }, Quoted(item))?;
        }
        f.write_str("]")
    })
}

fn mac([first, rest @ ..]: &[u8; 6]) -> impl Display {
    fmt::from_fn(move |f| {
        write!(f, "\"{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))?;
        f.write_str("\"")
    })
}

/// Prints text as a TOML string.
pub(crate) struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("\"")?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}")?,
                '\n' => f.write_str("\\n")?,
                _ if character.is_control() => write!(f, "\\u{:04X}", u32::from(character))?,
                _ => write!(f, "{character}")?,
            }
        }
        f.write_str("\"")
    }
}
