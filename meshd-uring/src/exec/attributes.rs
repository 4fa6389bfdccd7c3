//! A list of attributes that grows.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use mesh_core::job::{Attribute, Attributes, Edit, Entry, Owner, Scope};

#[derive(Clone, Default)]
pub(crate) struct AttributeList(pub Vec<u8>);

impl AttributeList {
    pub(crate) fn add(&mut self, owner: Owner, scope: Scope, attribute: Attribute<'_>) {
        Entry { owner, scope, attribute }.encode(|bytes| self.0.extend(bytes));
    }

    /// The caller's variables are most of a list, and each rank or task would pass over them again.
    pub(crate) fn without_inherited(all: Attributes<'_>) -> Self {
        let mut this = Self::default();
        all.filter(|it| !matches!(it.attribute, Attribute::Variable(Edit::Inherit, ..)))
            .for_each(|it| this.add(it.owner, it.scope, it.attribute));
        this
    }

    pub(crate) fn entries(&self) -> Attributes<'_> {
        Attributes::parse(&self.0).unwrap_or_default()
    }

    pub(crate) fn find<'a, T>(&'a self, pick: impl Fn(Attribute<'a>) -> Option<T>) -> Option<T> {
        self.entries().find_map(|entry| pick(entry.attribute))
    }

    pub(crate) fn has(&self, attribute: Attribute<'_>) -> bool {
        self.entries().any(|entry| entry.attribute == attribute)
    }

    /// A relative one is in the copy that `--sync` makes.
    pub(crate) fn directory(&self) -> PathBuf {
        let named =
            self.find(|it| if let Attribute::Directory(path) = it { Some(path) } else { None });
        OsStr::from_bytes(named.unwrap_or_default()).into()
    }

    pub(crate) fn sent(&self) -> Vec<u8> {
        let mut sent = Vec::with_capacity(self.0.len());
        self.entries().sent().for_each(|entry| entry.encode(|bytes| sent.extend(bytes)));
        sent
    }

    /// For people to read.
    pub(crate) fn command(&self, owner: Owner) -> Vec<String> {
        let words = self.entries().filter_map(|entry| match entry.attribute {
            Attribute::Argument(word) if entry.owner == owner => {
                Some(String::from_utf8_lossy(word))
            }
            _ => None,
        });
        words.map(String::from).collect()
    }
}
