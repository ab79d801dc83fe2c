//! A file's tables, and their keys.

use alloc::{format, vec::Vec};
use toml::de::DeTable;

use crate::{Error, error::Place, schema::Schema, value::Value};

/// A table that holds only its schema's keys.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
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
            .filter(|key| !schema.has(key.get_ref()))
            .min_by_key(|key| key.span().start);
        if let Some(key) = unknown {
            let offset = key.span().start;
            let cure = schema.advise(key.get_ref());
            return Err(Place { offset, ..place }.error(schema.complain(key.get_ref()), cure));
        }
        Ok(Self {
            place,
            schema,
            entries: Some(entries),
        })
    }

    pub fn key(self, name: &'static str) -> Key<'a> {
        debug_assert!(self.schema.has(name), "{name} is not declared");
        Key { table: self, name }
    }
}

/// One of the keys that a table may have.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    table: Table<'a>,
    pub name: &'static str,
}

impl<'a> Key<'a> {
    /// Another key of the same table.
    pub fn sibling(self, name: &'static str) -> Self {
        self.table.key(name)
    }

    pub fn get(self) -> Option<Value<'a>> {
        let Self { table, name } = self;
        let value = Value::new(table.place.text, name, table.entries?.get(name)?);
        Some(value.private_if(table.schema.holds_secrets()))
    }

    /// Where it is, or else its table's header.
    pub fn place(self) -> Place<'a> {
        self.get().map_or(self.table.place, |value| value.place)
    }

    /// Reads a key that may be absent.
    pub fn optional<T>(
        self,
        read: impl FnOnce(Value<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get().map(read).transpose()
    }

    /// Reads a key that is `default` when absent.
    pub fn or<T>(
        self,
        default: T,
        read: impl FnOnce(Value<'a>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.get().map_or(Ok(default), read)
    }

    pub fn required(self, example: &str) -> Result<Value<'a>, Error> {
        let Self { table, name } = self;
        self.get().ok_or_else(|| {
            table.place.error(
                format!("this {} has no `{name}`", table.schema.header),
                format!("add a line such as {name} = {example}"),
            )
        })
    }

    /// The table under it, empty if there is none.
    pub fn table(self, schema: &'static Schema) -> Result<Table<'a>, Error> {
        let absent = Table {
            place: self.table.place,
            schema,
            entries: None,
        };
        self.or(absent, |value| value.table(schema))
    }

    /// The tables listed under it, which may be at most `limit`.
    pub fn tables(self, schema: &'static Schema, limit: usize) -> Result<Vec<Table<'a>>, Error> {
        let Some(value) = self.get() else {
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

pub(crate) fn too_many(place: Place<'_>, limit: usize, schema: &Schema) -> Error {
    place.error(
        format!("the file has more than {limit} {} tables", schema.header),
        "remove some, or move them to another appliance",
    )
}
