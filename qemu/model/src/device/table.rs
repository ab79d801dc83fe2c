//! Objects of one kind, by the number that the driver chose for each.

use std::ops::Range;

use crate::violation::{Breach, Checked, breach, require};

pub(crate) struct Table<T> {
    kind: &'static str,
    range: Range<u32>,
    slots: Vec<Option<Box<T>>>,
}

impl<T> Table<T> {
    pub fn new(kind: &'static str, range: Range<u32>) -> Self {
        Self {
            kind,
            range,
            slots: Vec::new(),
        }
    }

    pub fn insert(&mut self, number: u32, object: T) -> Checked {
        let (kind, range) = (self.kind, &self.range);
        require!(
            range.contains(&number),
            Number,
            "{kind} {number} is outside {range:?}"
        );
        require!(
            self.find(number).is_none(),
            Number,
            "{kind} {number} is in use"
        );
        let index = number as usize;
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, || None);
        }
        self.slots[index] = Some(Box::new(object));
        Ok(())
    }

    pub fn find(&self, number: u32) -> Option<&T> {
        self.slots.get(number as usize)?.as_deref()
    }

    pub fn find_mut(&mut self, number: u32) -> Option<&mut T> {
        self.slots.get_mut(number as usize)?.as_deref_mut()
    }

    pub fn get(&self, number: u32) -> Checked<&T> {
        self.find(number).ok_or_else(|| missing(self.kind, number))
    }

    pub fn get_mut(&mut self, number: u32) -> Checked<&mut T> {
        let kind = self.kind;
        self.find_mut(number).ok_or_else(|| missing(kind, number))
    }

    pub fn remove(&mut self, number: u32) -> Checked<Box<T>> {
        let object = self.slots.get_mut(number as usize).and_then(Option::take);
        object.ok_or_else(|| missing(self.kind, number))
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        (0..self.slots.len() as u32).filter(|&number| self.find(number).is_some())
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(Option::as_deref)
    }
}

fn missing(kind: &str, number: u32) -> Breach {
    breach!(Number, "there is no {kind} {number}")
}
