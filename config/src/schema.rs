//! The kinds of tables, and the advice for a key that one does not have.

use alloc::{format, string::String, vec::Vec};

use crate::error::Excerpt;
use crate::{
    Adapter, AnaGroup, Config, Drives, Host, Log, Management, Namespace, Network, Polling, Pool,
    Port, Referral, State, Subsystem, Time, VolumeGroup,
};

/// Declares a table: its struct, the keys that it takes, how each is read, and how it is printed.
///
/// A field's name is its key, unless other keys are listed in brackets after it. Its expression
/// reads it, and may use the [`Key`](crate::table::Key) that `read` names first, the other
/// arguments of `read`, and the fields above. Its type prints it, through
/// [`Print`](crate::print::Print), in the order of the fields.
macro_rules! table {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident in $header:literal,
        read($key:ident $(, $argument:ident: $argument_type:ty)*) {
            $(
                $(#[$doc:meta])*
                $field:ident $([$($spelling:literal),+])?: $type:ty = $read:expr,
            )+
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)+
        }

        impl $name {
            pub(crate) const SCHEMA: $crate::schema::Schema = $crate::schema::Schema {
                header: $header,
                fields: &[$($crate::schema::table!(@keys $field $($($spelling)+)?)),+],
            };

            pub(crate) fn read<'a>(
                table: $crate::table::Table<'a>,
                $($argument: $argument_type,)*
            ) -> Result<Self, $crate::Error> {
                $(
                    let $key = table.key($crate::schema::table!(@keys $field $($($spelling)+)?)[0]);
                    let $field: $type = $read;
                )+
                Ok(Self { $($field),+ })
            }
        }

        impl $crate::print::Keys for $name {
            fn header(&self) -> &'static str {
                $header
            }

            fn visit(&self, visit: $crate::print::Visitor<'_>) -> core::fmt::Result {
                $($crate::print::Print::print(&self.$field, stringify!($field), visit)?;)+
                Ok(())
            }
        }

        /// A table within another is a [`Part`](crate::Part) of its own.
        impl $crate::print::Print for $name {}
    };
    (@keys $field:ident) => { &[stringify!($field)] };
    (@keys $field:ident $($spelling:literal)+) => { &[$($spelling),+] };
}
pub(crate) use table;

/// A kind of table.
pub(crate) struct Schema {
    /// Its header, as the file spells it.
    pub header: &'static str,
    /// The keys of each field.
    pub fields: &'static [&'static [&'static str]],
}

const SCHEMAS: [Schema; 16] = [
    Network::SCHEMA,
    Port::SCHEMA,
    VolumeGroup::SCHEMA,
    Subsystem::SCHEMA,
    Namespace::SCHEMA,
    AnaGroup::SCHEMA,
    Host::SCHEMA,
    Referral::SCHEMA,
    Pool::SCHEMA,
    Polling::SCHEMA,
    Drives::SCHEMA,
    Adapter::SCHEMA,
    Log::SCHEMA,
    Time::SCHEMA,
    Management::SCHEMA,
    State::SCHEMA,
];

impl Schema {
    fn keys(&self) -> impl Iterator<Item = &'static str> {
        self.fields.iter().copied().flatten().copied()
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys().any(|own| own == key)
    }

    /// A secret may have strayed to any place in such a table.
    pub fn holds_secrets(&self) -> bool {
        [Host::SCHEMA.header, Management::SCHEMA.header].contains(&self.header)
    }

    /// What is wrong with a key that this table does not have.
    pub fn complain(&self, unknown: &str) -> String {
        const LONGEST_NAME: usize = 15;
        let is_of_a_name = |it: char| it.is_ascii_alphabetic() || "_-".contains(it);
        let is_a_name = unknown.len() <= LONGEST_NAME && unknown.chars().all(is_of_a_name);
        if self.holds_secrets() && !is_a_name {
            return format!("{} has no such key", self.header);
        }
        format!("{} has no key {}", self.header, Excerpt(unknown))
    }

    /// The cure for a key that this table does not have. It guesses only at a slip of the hand.
    pub fn advise(&self, unknown: &str) -> String {
        let unknown = unknown.to_ascii_lowercase();
        let unknown = unknown.as_str();
        if unknown == "namespace" && !self.has(unknown) {
            return format!("write {}", Namespace::SCHEMA.header);
        }
        let homes = SCHEMAS.iter().filter(|other| other.has(unknown));
        let homes: Vec<_> = homes.map(|home| home.header).collect();
        let keys = Vec::from_iter(self.keys()).join(", ");
        match homes[..] {
            _ if self.has(unknown) => format!("did you mean `{unknown}`?"),
            [] => match self.nearest(unknown) {
                Some(key) => format!("did you mean `{key}`?"),
                None => format!("the keys here are {keys}"),
            },
            _ if self.header == Config::SCHEMA.header => match self.nearest(unknown) {
                Some(key) => format!("did you mean `{key}`?"),
                None => format!("move it under {}", homes.join(" or ")),
            },
            // A `key` or an `address` under [management] is meant for management.
            [home] if self.header != Management::SCHEMA.header => {
                format!("move it under {home}, or use one of the keys here: {keys}")
            }
            _ => format!("the keys here are {keys}"),
        }
    }

    /// The key from which `unknown` differs in at most a third of its letters.
    fn nearest(&self, unknown: &str) -> Option<&'static str> {
        let distances = self.keys().map(|key| (slips(unknown, key), key));
        let (distance, key) = distances.min()?;
        (3 * distance <= key.len().max(unknown.len())).then_some(key)
    }
}

/// How many bytes must be added, dropped, changed or swapped to turn `from` into `to`.
fn slips(from: &str, to: &str) -> usize {
    let (from, to) = (from.as_bytes(), to.as_bytes());
    let mut row: Vec<usize> = (0..=to.len()).collect();
    let (mut above, mut two_above) = (row.clone(), row.clone());
    for (i, &from_byte) in from.iter().enumerate() {
        (two_above, above, row) = (above, row, two_above);
        row[0] = i + 1;
        for (j, &to_byte) in to.iter().enumerate() {
            let changed = above[j] + usize::from(from_byte != to_byte);
            row[j + 1] = changed.min(above[j + 1] + 1).min(row[j] + 1);
            if i > 0 && j > 0 && (from[i - 1], from_byte) == (to_byte, to[j - 1]) {
                row[j + 1] = row[j + 1].min(two_above[j - 1] + 1);
            }
        }
    }
    row[to.len()]
}
