//! JSON objects that are taken apart key by key, so that whatever is left over gets named.

use std::{cell::RefCell, fmt::Display};

use anyhow::{Error, Result, anyhow, bail};
use serde_json::{Map, Value};

/// The settings that were not carried over.
#[derive(Default)]
pub(super) struct Notes(RefCell<Vec<String>>);

impl Notes {
    pub fn add(&self, note: String) {
        self.0.borrow_mut().push(note);
    }

    pub fn into_lines(self) -> Vec<String> {
        self.0.into_inner()
    }
}

/// The part of an object that has not been read yet.
pub(super) struct Object<'a> {
    /// What the enclosing objects are called, as in `subsystem "a": `.
    outer: String,
    /// What this one is called, as in `namespace "1": ` or `device.`.
    name: String,
    fields: Map<String, Value>,
    notes: &'a Notes,
}

impl<'a> Object<'a> {
    pub fn parse(text: &str, notes: &'a Notes) -> Result<Self> {
        let cure = "use a file that `nvmetcli save` wrote";
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => Ok(Self {
                outer: String::new(),
                name: String::new(),
                fields,
                notes,
            }),
            Ok(_) => bail!("the file is not a JSON object; {cure}"),
            Err(error) => bail!("the file is not valid JSON: {error}; {cure}"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn note(&self, text: impl Display) {
        self.notes.add(self.about(text));
    }

    pub fn error(&self, text: impl Display) -> Error {
        anyhow!(self.about(text))
    }

    fn about(&self, text: impl Display) -> String {
        format!("{}{}{text}", self.outer, self.name)
    }

    fn wrong(&self, key: &str, expected: &str) -> Error {
        self.error(format!(
            "{key} must be {expected}; correct it, or save the file again"
        ))
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        self.fields.remove(key).filter(|value| !value.is_null())
    }

    /// Takes a string or a number. An empty string is nvmetcli's way to leave a value unset.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        let Some(value) = self.take(key) else {
            return Ok(None);
        };
        let text = scalar(&value).ok_or_else(|| self.wrong(key, "a string or a number"))?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub fn number(&mut self, key: &str) -> Result<Option<u32>> {
        let number = self.text(key)?.map(|text| text.parse()).transpose();
        number.map_err(|_| self.wrong(key, "a whole number"))
    }

    pub fn required(&mut self, key: &str) -> Result<String> {
        self.text(key)?.ok_or_else(|| self.wrong(key, "set"))
    }

    /// Takes the key that tells this object from its siblings, and calls it by that from now on.
    pub fn identify(&mut self, kind: &str, key: &str) -> Result<String> {
        let id = self.required(key)?;
        self.name = format!("{kind} {id:?}: ");
        Ok(id)
    }

    /// As [`identify`](Self::identify), for a key that nothing but the notes has a use for.
    pub fn label(&mut self, kind: &str, key: &str) -> Result<()> {
        if let Some(id) = self.text(key)? {
            self.name = format!("{kind} {id:?}: ");
        }
        Ok(())
    }

    /// Takes a switch, which is off when absent.
    pub fn flag(&mut self, key: &str) -> Result<bool> {
        match self.text(key)?.map(|text| text.to_lowercase()).as_deref() {
            None | Some("0" | "false") => Ok(false),
            Some("1" | "true") => Ok(true),
            Some(_) => Err(self.wrong(key, "0 or 1")),
        }
    }

    fn list(&mut self, key: &str) -> Result<Vec<Value>> {
        match self.take(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => Ok(items),
            Some(_) => Err(self.wrong(key, "a list")),
        }
    }

    pub fn texts(&mut self, key: &str) -> Result<Vec<String>> {
        let texts: Option<_> = self.list(key)?.iter().map(scalar).collect();
        texts.ok_or_else(|| self.wrong(key, "a list of strings"))
    }

    /// Takes an object, which is empty when absent.
    pub fn object(&mut self, key: &str) -> Result<Self> {
        let value = self.take(key).unwrap_or_else(|| Map::new().into());
        self.child(key, value)
    }

    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>> {
        let items = self.list(key)?.into_iter().enumerate();
        items
            .map(|(index, item)| self.child(&format!("{key}[{index}]"), item))
            .collect()
    }

    fn child(&self, key: &str, value: Value) -> Result<Self> {
        let Value::Object(fields) = value else {
            return Err(self.wrong(key, "an object"));
        };
        Ok(Self {
            outer: self.about(""),
            name: format!("{key}."),
            fields,
            notes: self.notes,
        })
    }

    /// Drops `key` if it has a value that asks for nothing. Any other is left to be named.
    pub fn drop_default(&mut self, key: &str, defaults: &[&str]) {
        let value = self.fields.get(key).and_then(scalar);
        if value.is_some_and(|value| defaults.contains(&value.to_lowercase().as_str())) {
            self.fields.remove(key);
        }
    }

    /// Names every setting that was not taken. Not its value, which could be a secret.
    pub fn finish(self) {
        for (key, value) in &self.fields {
            if !value.is_null() && value != "" {
                self.note(format!(
                    "{}: Pollux has no such setting",
                    key.escape_debug()
                ));
            }
        }
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().into()),
        // Some tools rewrite 1 as 1.0.
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().trim_end_matches(".0").into()),
        _ => None,
    }
}
