//! Tables, and the keys that each may hold.

use alloc::{format, string::String, vec::Vec};
use toml::de::DeTable;

use super::{
    Error,
    error::{Excerpt, Place},
    value::Value,
};

/// A kind of table.
pub(super) struct Schema {
    /// Its header, as the file spells it.
    pub header: &'static str,
    keys: &'static [&'static str],
}

pub(super) const ROOT: Schema = Schema {
    header: "the top level",
    keys: &[
        "network",
        "port",
        "subsystem",
        "host",
        "referral",
        "pool",
        "polling",
        "management",
        "state",
    ],
};
pub(super) const NETWORK: Schema = Schema {
    header: "[network]",
    keys: &["address", "gateway", "mac"],
};
pub(super) const PORT: Schema = Schema {
    header: "[[port]]",
    keys: &["transport", "service"],
};
pub(super) const SUBSYSTEM: Schema = Schema {
    header: "[[subsystem]]",
    keys: &[
        "nqn",
        "allowed_hosts",
        "allow_any_host",
        "controller_ids",
        "serial",
        "model",
        "shared",
        "ana_group",
        "namespace",
    ],
};
pub(super) const NAMESPACE: Schema = Schema {
    header: "[[subsystem.namespace]]",
    keys: &[
        "id",
        "drive",
        "drive_namespace",
        "ram",
        "block_size",
        "read_only",
        "write_back",
        "uuid",
        "nguid",
        "ana_group",
        "max_iops",
        "max_bandwidth",
    ],
};
pub(super) const ANA_GROUP: Schema = Schema {
    header: "[[subsystem.ana_group]]",
    keys: &["id", "state"],
};
pub(super) const HOST: Schema = Schema {
    header: "[[host]]",
    keys: &["nqn", "key", "controller_key", "hash", "dh_group"],
};
pub(super) const MANAGEMENT: Schema = Schema {
    header: "[management]",
    keys: &["service", "token"],
};
pub(super) const REFERRAL: Schema = Schema {
    header: "[[referral]]",
    keys: &["address", "transport", "service"],
};
pub(super) const POOL: Schema = Schema {
    header: "[pool]",
    keys: &["unit", "min", "max", "in_capsule"],
};
pub(super) const POLLING: Schema = Schema {
    header: "[polling]",
    keys: &["spin"],
};
pub(super) const STATE: Schema = Schema {
    header: "[state]",
    keys: &["drive"],
};
const SCHEMAS: [Schema; 11] = [
    NETWORK, PORT, SUBSYSTEM, NAMESPACE, ANA_GROUP, HOST, REFERRAL, POOL, POLLING, MANAGEMENT,
    STATE,
];

impl Schema {
    /// A secret may have strayed to any place in such a table.
    pub fn holds_secrets(&self) -> bool {
        [HOST.header, MANAGEMENT.header].contains(&self.header)
    }

    /// What is wrong with a key that this table does not have.
    fn complain(&self, unknown: &str) -> String {
        const LONGEST_NAME: usize = 15;
        let is_of_a_name = |it: char| it.is_ascii_alphabetic() || "_-".contains(it);
        let is_a_name = unknown.len() <= LONGEST_NAME && unknown.chars().all(is_of_a_name);
        if self.holds_secrets() && !is_a_name {
            return format!("{} has no such key", self.header);
        }
        format!("{} has no key {}", self.header, Excerpt(unknown))
    }

    /// The cure for a key that this table does not have. It guesses only at a slip of the hand.
    fn advise(&self, unknown: &str) -> String {
        let unknown = unknown.to_ascii_lowercase();
        let unknown = unknown.as_str();
        if unknown == "namespace" && !self.keys.contains(&unknown) {
            return format!("write {}", NAMESPACE.header);
        }
        let homes = SCHEMAS.iter().filter(|other| other.keys.contains(&unknown));
        let homes: Vec<_> = homes.map(|home| home.header).collect();
        let keys = self.keys.join(", ");
        match homes[..] {
            _ if self.keys.contains(&unknown) => format!("did you mean `{unknown}`?"),
            [] => match self.nearest(unknown) {
                Some(key) => format!("did you mean `{key}`?"),
                None => format!("the keys here are {keys}"),
            },
            _ if self.header == ROOT.header => format!("move it under {}", homes.join(" or ")),
            // A `key` or an `address` under [management] is meant for management.
            [home] if self.header != MANAGEMENT.header => {
                format!("move it under {home}, or use one of the keys here: {keys}")
            }
            _ => format!("the keys here are {keys}"),
        }
    }

    /// The key from which `unknown` differs in at most a third of its letters.
    fn nearest(&self, unknown: &str) -> Option<&'static str> {
        let distances = self.keys.iter().map(|&key| (slips(unknown, key), key));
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

/// A table that holds only its schema's keys.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub place: Place<'a>,
    schema: &'static Schema,
    /// `None` for a table that the file leaves out.
    entries: Option<&'a DeTable<'a>>,
}

impl<'a> Table<'a> {
    pub fn new(
        place: Place<'a>,
        schema: &'static Schema,
        entries: &'a DeTable<'a>,
    ) -> Result<Self, Error> {
        let unknown = entries
            .keys()
            .filter(|key| !schema.keys.contains(&key.get_ref().as_ref()))
            .min_by_key(|key| key.span().start);
        if let Some(key) = unknown {
            let offset = key.span().start;
            return Err(Place { offset, ..place }
                .error(schema.complain(key.get_ref()), schema.advise(key.get_ref())));
        }
        Ok(Self {
            place,
            schema,
            entries: Some(entries),
        })
    }

    pub fn get(&self, key: &'static str) -> Option<Value<'a>> {
        let value = self.entries?.get(key)?;
        Some(Value::new(self.place.text, key, value).private_if(self.schema.holds_secrets()))
    }

    /// Reads a key that may be absent.
    pub fn optional<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(Value<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(read).transpose()
    }

    /// Reads a key that is false when absent.
    pub fn flag(&self, key: &'static str) -> Result<bool, Error> {
        Ok(self.optional(key, Value::boolean)?.unwrap_or(false))
    }

    pub fn required(&self, key: &'static str, example: &str) -> Result<Value<'a>, Error> {
        self.get(key).ok_or_else(|| {
            self.place.error(
                format!("this {} has no `{key}`", self.schema.header),
                format!("add a line such as {key} = {example}"),
            )
        })
    }

    /// Where `key` is, or else the table's header.
    pub fn place_of(&self, key: &'static str) -> Place<'a> {
        self.get(key).map_or(self.place, |value| value.place)
    }

    /// The table under `key`, empty if there is none.
    pub fn table(&self, key: &'static str, schema: &'static Schema) -> Result<Self, Error> {
        let absent = Self {
            place: self.place,
            schema,
            entries: None,
        };
        Ok(self
            .optional(key, |value| value.table(schema))?
            .unwrap_or(absent))
    }

    /// The tables listed under `key`, which may be at most `limit`.
    pub fn tables(
        &self,
        key: &'static str,
        schema: &'static Schema,
        limit: usize,
    ) -> Result<Vec<Self>, Error> {
        let Some(value) = self.get(key) else {
            return Ok(Vec::new());
        };
        let value = value.private_if(schema.holds_secrets());
        let items = value.list(&format!("write it as {}", schema.header))?;
        if let Some(extra) = items.get(limit) {
            return Err(too_many(extra.place, limit, schema));
        }
        items.into_iter().map(|item| item.table(schema)).collect()
    }
}

pub(super) fn too_many(place: Place<'_>, limit: usize, schema: &Schema) -> Error {
    place.error(
        format!("the file has more than {limit} {} tables", schema.header),
        "remove some, or move them to another appliance",
    )
}
