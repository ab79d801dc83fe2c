//! JSON objects that are taken apart key by key, so that whatever is left over gets named.

use std::{cell::RefCell, fmt::Display, rc::Rc};

use anyhow::{Error, Result, anyhow, bail};
use serde_json::{Map, Value};

/// The longest NQN. A longer name is cut short, as every note about its object repeats it.
const MAX_NAME: usize = 223;

/// Minor notes, which an object shares with those inside it.
pub(crate) type Notes = Rc<RefCell<Vec<String>>>;

/// The part of an object that has not been read yet.
pub(crate) struct Object {
    /// What the enclosing objects are called, as in `subsystem "a": `.
    outer: String,
    /// What this one is called, as in `namespace "1": ` or `device.`.
    name: String,
    fields: Map<String, Value>,
    pub notes: Notes,
}

impl Object {
    pub fn parse(text: &str) -> Result<Self> {
        let cure = "use a file that `nvmetcli save` wrote";
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => Ok(Self {
                outer: String::new(),
                name: String::new(),
                fields,
                notes: Notes::default(),
            }),
            Ok(_) => bail!("the file is not a JSON object; {cure}"),
            Err(error) => bail!("the file is not valid JSON: {error}; {cure}"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn note(&self, text: impl Display) {
        self.notes.borrow_mut().push(self.about(text));
    }

    pub fn error(&self, text: impl Display) -> Error {
        anyhow!(self.about(text))
    }

    /// Puts this object's full name before `text`.
    pub fn about(&self, text: impl Display) -> String {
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
        self.call(kind, &id);
        Ok(id)
    }

    /// As [`identify`](Self::identify), for a key that nothing but the notes has a use for.
    pub fn label(&mut self, kind: &str, key: &str) -> Result<()> {
        if let Some(id) = self.text(key)? {
            self.call(kind, &id);
        }
        Ok(())
    }

    fn call(&mut self, kind: &str, id: &str) {
        let id = &id[..id.floor_char_boundary(MAX_NAME)];
        self.name = format!("{kind} {id:?}: ");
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

    /// As [`objects`](Self::objects), for parts that may be left out: each has notes of its own.
    pub fn parts(&mut self, key: &str) -> Result<Vec<Self>> {
        let mut parts = self.objects(key)?;
        for part in &mut parts {
            part.notes = Notes::default();
        }
        Ok(parts)
    }

    fn child(&self, key: &str, value: Value) -> Result<Self> {
        let Value::Object(fields) = value else {
            return Err(self.wrong(key, "an object"));
        };
        Ok(Self {
            outer: self.about(""),
            name: format!("{key}."),
            fields,
            notes: self.notes.clone(),
        })
    }

    /// Drops `key` if it has a value that asks for nothing. Any other is left to be named.
    pub fn drop_default(&mut self, key: &str, defaults: &[&str]) {
        let value = self.fields.get(key).and_then(scalar);
        if value.is_some_and(|value| defaults.contains(&value.to_lowercase().as_str())) {
            self.fields.remove(key);
        }
    }

    /// The settings that were not taken. Not their values, which could be secrets.
    fn rest(&self) -> impl Iterator<Item = impl Display> {
        let set = (self.fields.iter()).filter(|(_, value)| !value.is_null() && *value != "");
        set.map(|(key, _)| key.escape_debug())
    }

    /// Notes every setting that was not taken.
    pub fn finish(self) -> Notes {
        for key in self.rest() {
            self.note(format!("{key}: Pollux has no such setting"));
        }
        self.notes
    }

    /// For an object that says who gets in, where a setting cannot be dropped safely.
    pub fn refuse_rest(&self) -> Result<()> {
        self.rest().next().map_or(Ok(()), |key| {
            Err(self.error(format!(
                "{key}: Pollux has no such setting, and it may restrict access; remove it if it \
                 does not"
            )))
        })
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
