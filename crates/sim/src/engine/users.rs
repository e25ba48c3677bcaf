//! Counts what depends on each object, so that destroying one needs no search.

use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct Users(BTreeMap<u32, u32>);

impl Users {
    pub fn add(&mut self, number: u32) {
        *self.0.entry(number).or_default() += 1;
    }

    pub fn remove(&mut self, number: u32) {
        if let Some(count @ 2..) = self.0.remove(&number) {
            self.0.insert(number, count - 1);
        }
    }

    pub fn of(&self, number: u32) -> u32 {
        self.0.get(&number).copied().unwrap_or(0)
    }
}
