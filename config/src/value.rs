//! Single values, read in every spelling that leaves no doubt.

use alloc::{
    collections::{BTreeMap, btree_map::Entry},
    format,
    string::{String, ToString},
    vec::Vec,
};
use core::net::SocketAddr;
use core::{fmt::Display, net::IpAddr, ops::RangeInclusive};
use toml::{Spanned, de::DeValue};

use crate::{
    Error, Size,
    error::{Excerpt, Place},
    schema::Schema,
    table::Table,
};

pub(crate) const MAX_SERIAL: usize = 20;

/// A value in the file, with the key that it belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    pub place: Place<'a>,
    key: &'static str,
    value: &'a DeValue<'a>,
    /// Whether it may be a secret, perhaps under the wrong key. No message repeats it then.
    is_private: bool,
}

impl<'a> Value<'a> {
    pub fn new(text: &'a str, key: &'static str, value: &'a Spanned<DeValue<'a>>) -> Self {
        let offset = value.span().start;
        Self {
            place: Place { text, offset },
            key,
            value: value.get_ref(),
            is_private: false,
        }
    }

    pub fn private_if(mut self, is_private: bool) -> Self {
        self.is_private |= is_private;
        self
    }

    /// The error for a value that its key cannot take.
    pub fn invalid(self, cure: impl Into<String>) -> Error {
        let shown = match self.value {
            _ if self.is_private => "this value".into(),
            DeValue::String(text) => Excerpt(text).to_string(),
            DeValue::Integer(_) => match self.as_number() {
                Some(number) => number.to_string(),
                None => "negative or that large".into(),
            },
            DeValue::Float(_) => "a fraction".into(),
            DeValue::Boolean(truth) => truth.to_string(),
            DeValue::Datetime(_) => "a date".into(),
            DeValue::Array(_) => "this list".into(),
            DeValue::Table(_) => "a single table".into(),
        };
        self.place
            .error(format!("`{}` cannot be {shown}", self.key), cure)
    }

    /// The text without its padding, if this is text.
    pub fn as_text(self) -> Option<&'a str> {
        self.value.as_str().map(str::trim)
    }

    fn as_number(self) -> Option<u64> {
        if let Some(number) = self.value.as_integer() {
            return u64::from_str_radix(number.as_str(), number.radix()).ok();
        }
        let text = self.as_text()?;
        match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        }
    }

    /// Reads text through `parse`.
    pub fn parsed<T>(
        self,
        cure: &str,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<T, Error> {
        self.as_text()
            .and_then(parse)
            .ok_or_else(|| self.invalid(cure))
    }

    /// Reads the name of one of `all`, in any case, and with or without its dashes.
    pub fn choice<T: Copy>(self, all: &[T], name: fn(T) -> &'static str) -> Result<T, Error> {
        let plain = |text: &str| text.replace(['-', '_', ' '], "").to_ascii_lowercase();
        let given = self.as_text().map(plain);
        let found = all.iter().find(|&&each| Some(plain(name(each))) == given);
        found.copied().ok_or_else(|| {
            let names: Vec<_> = all
                .iter()
                .map(|&each| format!("{:?}", name(each)))
                .collect();
            self.invalid(format!("write one of {}", names.join(", ")))
        })
    }

    pub fn number<T>(self, range: RangeInclusive<T>) -> Result<T, Error>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let number = self.as_number().and_then(|number| number.try_into().ok());
        number
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                let (least, most) = (range.start(), range.end());
                self.invalid(format!("write a whole number from {least} to {most}"))
            })
    }

    /// Reads a port number.
    pub fn service(self) -> Result<u16, Error> {
        self.number(1..=u16::MAX)
    }

    pub fn boolean(self) -> Result<bool, Error> {
        match self.value.as_bool() {
            Some(truth) => Ok(truth),
            None => self.parsed("write true or false", |text| {
                text.to_ascii_lowercase().parse().ok()
            }),
        }
    }

    pub fn size(self) -> Result<u64, Error> {
        match self.as_number() {
            Some(bytes) => Ok(bytes),
            None => self.parsed("write a size such as \"64MiB\"", |text| {
                Some(Size::parse(text)?.0)
            }),
        }
    }

    /// Reads a size that is a whole number of `step`s, and at least `least`.
    pub fn size_in_steps(self, step: u64, least: u64) -> Result<u64, Error> {
        let bytes = self.size()?;
        if bytes < least {
            let least = Size(least);
            return Err(self.invalid(format!("write at least {least}, as in \"64MiB\"")));
        }
        if !bytes.is_multiple_of(step) {
            return Err(self.invalid(format!("write a multiple of {step} bytes")));
        }
        Ok(bytes)
    }

    /// Reads a serial number or a model, which NVMe keeps in an ASCII field of `max_len` bytes.
    pub fn label(self, max_len: usize) -> Result<String, Error> {
        let text = match self.value.as_integer() {
            Some(digits) if digits.radix() == 10 => Some(digits.as_str()),
            _ => self.as_text(),
        };
        text.filter(|text| (1..=max_len).contains(&text.len()))
            .filter(|text| text.chars().all(|c| c.is_ascii_graphic() || c == ' '))
            .map(String::from)
            .ok_or_else(|| {
                self.invalid(format!(
                    "write 1 to {max_len} printable ASCII characters, in quotes"
                ))
            })
    }

    /// Reads the serial number that names a drive.
    pub fn drive_serial(self) -> Result<String, Error> {
        if self.as_text().is_some_and(|text| text.starts_with("/dev/")) {
            let cure = "write the drive's serial number, which the console lists at boot";
            return Err(self.invalid(cure));
        }
        self.label(MAX_SERIAL)
    }

    /// Reads an NQN. Like Linux, this does not insist on the `nqn.` form.
    pub fn nqn(self, max_len: usize) -> Result<&'a str, Error> {
        let cure =
            format!("write a name of 1 to {max_len} bytes, without spaces or invisible characters");
        self.parsed(&cure, |text| {
            ((1..=max_len).contains(&text.len()) && text.chars().all(is_visible)).then_some(text)
        })
    }

    /// Reads a UUID or an NGUID.
    pub fn identifier(self) -> Result<[u8; 16], Error> {
        let cure = "write 32 hexadecimal digits, not all zero, as `uuidgen` prints them";
        self.parsed(cure, |text| {
            let id = uuid::Uuid::try_parse(text).ok()?;
            (!id.is_nil()).then(|| id.into_bytes())
        })
    }

    pub fn ip(self) -> Result<IpAddr, Error> {
        self.parsed(
            "write a host's address, such as \"192.0.2.1\"",
            parse_unicast,
        )
    }

    /// An address, with a port unless that is `service`.
    pub fn server(self, service: u16) -> Result<SocketAddr, Error> {
        let cure = "write an address, not a name, such as \"192.0.2.5\" or \"192.0.2.5:5000\"";
        self.parsed(cure, |text| {
            let (ip, port) = (text.parse::<SocketAddr>()).map_or((text.into(), service), |it| {
                (format!("{}", it.ip()), it.port())
            });
            (port != 0).then_some(SocketAddr::new(parse_unicast(&ip)?, port))
        })
    }

    pub fn mac(self) -> Result<[u8; 6], Error> {
        self.parsed(
            "write a card's address, such as \"52:54:00:12:34:56\"",
            |text| {
                let digits = text.replace([':', '-', '.'], "");
                let well_formed =
                    digits.len() == 12 && digits.chars().all(|c| c.is_ascii_hexdigit());
                let [_, _, mac @ ..] = u64::from_str_radix(&digits, 16).ok()?.to_be_bytes();
                let is_unicast = mac != [0; 6] && mac[0] & 1 == 0;
                (well_formed && is_unicast).then_some(mac)
            },
        )
    }

    pub fn list(self, cure: &str) -> Result<Vec<Self>, Error> {
        let items = self.value.as_array().ok_or_else(|| self.invalid(cure))?;
        let item = |item| Self::new(self.place.text, self.key, item).private_if(self.is_private);
        Ok(items.iter().map(item).collect())
    }

    pub fn table(self, schema: &'static Schema) -> Result<Table<'a>, Error> {
        match self.value.as_table() {
            Some(entries) => Table::new(self.place, schema, entries),
            None => Err((self.private_if(schema.holds_secrets()))
                .invalid(format!("write it as {}", schema.header))),
        }
    }
}

/// A character that cannot be seen would make two names that look alike differ.
fn is_visible(character: char) -> bool {
    let printable = character.escape_debug().len() == 1;
    character.is_ascii_graphic()
        || (printable && !character.is_whitespace() && character != char::REPLACEMENT_CHARACTER)
}

/// Reads an address that one host on a network can have.
pub(crate) fn parse_unicast(text: &str) -> Option<IpAddr> {
    let ip = text.trim().parse::<IpAddr>().ok()?.to_canonical();
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    let special = ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || is_broadcast;
    (!special).then_some(ip)
}

/// Values that may appear only once, with the place of each.
pub(crate) struct Unique<'a, T>(BTreeMap<T, Place<'a>>);

impl<T> Default for Unique<'_, T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<'a, T: Ord> Unique<'a, T> {
    /// The place of the least value within `range`.
    pub fn first_in(&self, range: RangeInclusive<T>) -> Option<Place<'a>> {
        self.0.range(range).next().map(|(_, place)| *place)
    }

    pub fn insert(&mut self, value: T, place: Place<'a>, what: &str) -> Result<(), Error> {
        match self.0.entry(value) {
            Entry::Vacant(entry) => {
                entry.insert(place);
                Ok(())
            }
            Entry::Occupied(first) => Err(place.error(
                format!("this {what} is already on line {}", first.get().line()),
                "change or remove one of the two",
            )),
        }
    }
}
