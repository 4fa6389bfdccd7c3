//! One transaction as bytes: SQL with its values. It is what the log holds.
//!
//! Each item is a tag, a length where the tag has none, and that many bytes. A tag of up to 8 is an
//! integer of so many bytes, little-endian. Values are bound in order, and `RUN` runs the statement.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Statement};

const NULL: u8 = 9;
const REAL: u8 = 10;
const RUN: u8 = 11;
const EMPTY_BLOB: u8 = 12;
/// These have a length, as a little-endian `u32`.
const TEXT: u8 = 13;
const BLOB: u8 = 14;
const STATEMENT: u8 = 15;
const SCRIPT: u8 = 16;

/// A change should be committed once it has this many bytes.
const FULL: usize = 1 << 20;

/// Its statements must give the same result on every copy, so they read no clock and nothing random.
#[derive(Default)]
pub(crate) struct Change {
    bytes: Vec<u8>,
    /// The last one, which is not written again.
    statement: String,
}

pub(crate) trait Value {
    fn value(&self) -> ValueRef<'_>;
}

macro_rules! values {
    ($($type:ty => $variant:ident($it:ident => $make:expr),)*) => {$(
        impl Value for $type {
            fn value(&self) -> ValueRef<'_> {
                let $it = self;
                ValueRef::$variant($make)
            }
        }
    )*};
}

values! {
    bool => Integer(it => (*it).into()),
    u8 => Integer(it => (*it).into()),
    u32 => Integer(it => (*it).into()),
    i64 => Integer(it => *it),
    f64 => Real(it => *it),
    &str => Text(it => it.as_bytes()),
    String => Text(it => it.as_bytes()),
    &[u8] => Blob(it => it),
    Vec<u8> => Blob(it => it),
}

impl<T: Value> Value for Option<T> {
    fn value(&self) -> ValueRef<'_> {
        self.as_ref().map_or(ValueRef::Null, T::value)
    }
}

impl Value for ValueRef<'_> {
    fn value(&self) -> ValueRef<'_> {
        *self
    }
}

impl Change {
    pub(crate) fn of(statement: &str, values: &[&dyn Value]) -> Self {
        let mut this = Self::default();
        this.add(statement, values);
        this
    }

    pub(crate) fn add(&mut self, statement: &str, values: &[&dyn Value]) {
        self.add_row(statement, values.iter().map(|it| it.value()));
    }

    /// Several statements with no values.
    pub(crate) fn add_script(&mut self, script: &str) {
        self.put(SCRIPT, script.as_bytes());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= FULL
    }

    fn add_row<'a>(&mut self, statement: &str, values: impl Iterator<Item = ValueRef<'a>>) {
        if self.statement != statement {
            self.statement = statement.into();
            self.put(STATEMENT, statement.as_bytes());
        }
        for value in values {
            match value {
                ValueRef::Null => self.bytes.push(NULL),
                ValueRef::Integer(number) => {
                    let len = (8 - number.leading_zeros() / 8).to_le_bytes()[0];
                    self.bytes.push(len);
                    self.bytes.extend(&number.to_le_bytes()[..len.into()]);
                }
                ValueRef::Real(number) => {
                    self.bytes.push(REAL);
                    self.bytes.extend(number.to_le_bytes());
                }
                ValueRef::Text(text) => self.put(TEXT, text),
                ValueRef::Blob([]) => self.bytes.push(EMPTY_BLOB),
                ValueRef::Blob(blob) => self.put(BLOB, blob),
            }
        }
        self.bytes.push(RUN);
    }

    fn put(&mut self, tag: u8, bytes: &[u8]) {
        self.bytes.push(tag);
        self.bytes.extend(u32::try_from(bytes.len()).expect("SQLite takes less").to_le_bytes());
        self.bytes.extend(bytes);
    }

    /// Gives `emit` changes that run `insert` for each row of `query`.
    pub(crate) fn copy_rows(
        query: &mut Statement<'_>,
        insert: &str,
        emit: &mut dyn FnMut(Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (columns, mut change) = (query.column_count(), Self::default());
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            change.add_row(insert, (0..columns).map(|at| row.get_ref_unwrap(at)));
            if change.is_full() {
                emit(std::mem::take(&mut change))?;
            }
        }
        if change.is_empty() { Ok(()) } else { emit(change) }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Runs the change with those bytes. The caller has begun a transaction.
    pub(crate) fn apply(mut bytes: &[u8], sql: &Connection) -> rusqlite::Result<()> {
        let (mut statement, mut bound) = (None, 0);
        while !bytes.is_empty() {
            let (tag, item) = take_item(&mut bytes).ok_or(rusqlite::Error::InvalidQuery)?;
            let text = || str::from_utf8(item).map_err(|_| rusqlite::Error::InvalidQuery);
            let word = || std::array::from_fn(|at| item.get(at).copied().unwrap_or(0));
            let value = match tag {
                ..=8 => ValueRef::Integer(i64::from_le_bytes(word())),
                NULL => ValueRef::Null,
                REAL => ValueRef::Real(f64::from_le_bytes(word())),
                TEXT => ValueRef::Text(item),
                BLOB | EMPTY_BLOB => ValueRef::Blob(item),
                STATEMENT => {
                    statement = Some(sql.prepare_cached(text()?)?);
                    continue;
                }
                SCRIPT => {
                    sql.execute_batch(text()?)?;
                    continue;
                }
                RUN => {
                    statement.as_mut().ok_or(rusqlite::Error::InvalidQuery)?.raw_execute()?;
                    bound = 0;
                    continue;
                }
                _ => return Err(rusqlite::Error::InvalidQuery),
            };
            bound += 1;
            statement
                .as_mut()
                .ok_or(rusqlite::Error::InvalidQuery)?
                .raw_bind_parameter(bound, value)?;
        }
        Ok(())
    }
}

impl From<Vec<u8>> for Change {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, statement: String::new() }
    }
}

impl From<Change> for Vec<u8> {
    fn from(change: Change) -> Self {
        change.bytes
    }
}

fn take_item<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let tag = *bytes.split_off_first()?;
    let len = match tag {
        ..=8 => tag.into(),
        REAL => 8,
        NULL | RUN | EMPTY_BLOB => 0,
        _ => u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize,
    };
    Some((tag, bytes.split_off(..len)?))
}

#[cfg(test)]
mod tests {
    use rusqlite::types::Value as Stored;

    use super::*;

    #[test]
    fn every_kind_of_value_comes_back_also_through_a_copy() {
        let sql = Connection::open_in_memory().unwrap();
        let mut change = Change::default();
        change.add_script("CREATE TABLE first (it); CREATE TABLE second (it)");
        let numbers = [0, 1, 255, 256, -1, i64::MIN, i64::MAX];
        let others: [&dyn Value; 5] = [&None::<u8>, &-0.5, &"", &Vec::new(), &vec![0, RUN]];
        for value in numbers.iter().map(|it| it as &dyn Value).chain(others) {
            change.add("INSERT INTO first VALUES (?)", &[value]);
        }
        Change::apply(change.bytes(), &sql).unwrap();
        let mut query = sql.prepare("SELECT * FROM first").unwrap();
        let mut emit = |copy: Change| Ok(Change::apply(copy.bytes(), &sql)?);
        Change::copy_rows(&mut query, "INSERT INTO second VALUES (?)", &mut emit).unwrap();

        let mut all = sql.prepare("SELECT * FROM second").unwrap();
        let stored: Vec<Stored> = all.query_map([], |row| row.get(0)).unwrap().flatten().collect();
        let rest = [
            Stored::Null,
            Stored::Real(-0.5),
            Stored::Text(String::new()),
            Stored::Blob(vec![]),
            Stored::Blob(vec![0, RUN]),
        ];
        assert_eq!(stored, [&numbers.map(Stored::Integer)[..], &rest].concat());
        assert!(Change::apply(&change.bytes()[..9], &sql).is_err());
    }
}
