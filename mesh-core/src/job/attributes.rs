//! Typed attributes of a job, its programs and its ranks, in bytes that the host keeps.

use core::time::Duration;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Process, Rank};
use crate::Malformed;

/// Whose attribute it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The job's, and so every rank's.
    Job,
    /// That of the program with this index, and so of its ranks.
    App(u32),
    /// A rank's, or with the wildcard every rank's.
    Rank(Rank),
}

/// Who knows of an attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only the coordinator.
    Local,
    /// It is sent with the launch.
    Sent,
}

/// What is done to an environment variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// It has this value before the host's set-up and the coordinator have their say.
    Inherit,
    /// It ends up with this value.
    Set,
    /// The value and a `:` go before it.
    Prepend,
    /// A `:` and the value go after it.
    Append,
}

impl Edit {
    /// The pieces of the variable's new value. An empty entry in a search path would mean the
    /// working directory, so there is a `:` only between two values.
    pub fn apply<'a>(self, old: &'a [u8], value: &'a [u8]) -> [&'a [u8]; 3] {
        let between: &[u8] = if old.is_empty() || value.is_empty() { b"" } else { b":" };
        match self {
            Self::Inherit | Self::Set => [value, b"", b""],
            Self::Prepend => [value, between, old],
            Self::Append => [old, between, value],
        }
    }
}

/// A key with its value. Paths, arguments and variables are bytes, as the kernel has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attribute<'a> {
    /// What people call it.
    Name(&'a str),
    /// Where it runs.
    Directory(&'a [u8]),
    /// The next word of its command.
    Argument(&'a [u8]),
    /// An edit, a name without `=`, and a value.
    Variable(Edit, &'a [u8], &'a [u8]),
    /// It reads the coordinator's standard input.
    Input,
    /// It is bound to this core.
    Core(u32),
    /// How long it may run.
    Timeout(Duration),
    /// How long a node may be silent.
    Grace(Duration),
    /// How often it may start again.
    Restarts(u32),
    /// A failure leaves the other ranks running.
    KeepGoing,
    /// Its output is passed on in whole lines.
    WholeLines,
    /// Its standard output is a terminal.
    Terminal,
    /// Its mask for the modes of new files.
    Umask(u32),
    /// One of Linux's resources, by its number, and the soft limit on it.
    Limit(u8, u64),
}

const EDITS: [Edit; 4] = [Edit::Inherit, Edit::Set, Edit::Prepend, Edit::Append];
/// The key of the first of those.
const VARIABLE: u8 = 16;

impl<'a> Attribute<'a> {
    fn parse(key: u8, value: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let number = || value.try_into().map(u32::from_le_bytes).map_err(|_| Malformed);
        let nanos = || value.try_into().map(u64::from_le_bytes).map_err(|_| Malformed);
        Ok(Some(match key {
            1 => Self::Name(str::from_utf8(value).map_err(|_| Malformed)?),
            2 => Self::Directory(value),
            3 => Self::Argument(value),
            4 => Self::Input,
            5 => Self::Core(number()?),
            6 => Self::Timeout(Duration::from_nanos(nanos()?)),
            7 => Self::Grace(Duration::from_nanos(nanos()?)),
            8 => Self::Restarts(number()?),
            9 => Self::KeepGoing,
            10 => Self::WholeLines,
            11 => Self::Terminal,
            12 => Self::Umask(number()?),
            13 => {
                let (&resource, limit) = value.split_first().ok_or(Malformed)?;
                Self::Limit(resource, u64::from_le_bytes(limit.try_into().map_err(|_| Malformed)?))
            }
            _ => {
                let edit = key.checked_sub(VARIABLE).and_then(|at| EDITS.get(usize::from(at)));
                let Some(&edit) = edit else { return Ok(None) };
                let equals = value.iter().position(|&byte| byte == b'=').ok_or(Malformed)?;
                Self::Variable(edit, &value[..equals], &value[equals + 1..])
            }
        }))
    }

    fn with_bytes(self, take: impl FnOnce(u8, &[&[u8]])) {
        let nanos = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX).to_le_bytes();
        match self {
            Self::Name(name) => take(1, &[name.as_bytes()]),
            Self::Directory(path) => take(2, &[path]),
            Self::Argument(word) => take(3, &[word]),
            Self::Input => take(4, &[]),
            Self::Core(core) => take(5, &[&core.to_le_bytes()]),
            Self::Timeout(time) => take(6, &[&nanos(time)]),
            Self::Grace(time) => take(7, &[&nanos(time)]),
            Self::Restarts(count) => take(8, &[&count.to_le_bytes()]),
            Self::KeepGoing => take(9, &[]),
            Self::WholeLines => take(10, &[]),
            Self::Terminal => take(11, &[]),
            Self::Umask(mask) => take(12, &[&mask.to_le_bytes()]),
            Self::Limit(resource, limit) => take(13, &[&[resource], &limit.to_le_bytes()]),
            Self::Variable(edit, name, value) => take(VARIABLE + edit as u8, &[name, b"=", value]),
        }
    }
}

/// An attribute in a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// Whose it is.
    pub owner: Owner,
    /// Who knows of it.
    pub scope: Scope,
    /// What it says.
    pub attribute: Attribute<'a>,
}

/// Its value follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    key: u8,
    is_sent: u8,
    owner_kind: u8,
    owner: U32,
    len: U32,
}

impl<'a> Entry<'a> {
    /// Gives `put` the bytes to add to a list.
    pub fn encode(self, mut put: impl FnMut(&[u8])) {
        let (owner_kind, owner) = match self.owner {
            Owner::Job => (0, 0),
            Owner::App(index) => (1, index),
            Owner::Rank(rank) => (2, rank.0),
        };
        self.attribute.with_bytes(|key, pieces| {
            let len = pieces.iter().map(|piece| piece.len()).sum::<usize>();
            let len = u32::try_from(len).expect("the kernel takes no such argument").into();
            let is_sent = (self.scope == Scope::Sent).into();
            put(Head { key, is_sent, owner_kind, owner: owner.into(), len }.as_bytes());
            pieces.iter().for_each(|piece| put(piece));
        });
    }

    /// Takes one off the front. It is `None` if only a later release knows its key.
    fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Malformed> {
        let (head, rest) = Head::read_from_prefix(bytes).map_err(|_| Malformed)?;
        let value;
        (value, *bytes) = rest.split_at_checked(head.len.get() as usize).ok_or(Malformed)?;
        let owner = match head.owner_kind {
            0 => Owner::Job,
            1 => Owner::App(head.owner.get()),
            2 => Owner::Rank(Rank(head.owner.get())),
            _ => return Err(Malformed),
        };
        let scope = if head.is_sent == 0 { Scope::Local } else { Scope::Sent };
        Ok(Attribute::parse(head.key, value)?.map(|attribute| Self { owner, scope, attribute }))
    }
}

/// A checked view of encoded entries, which it gives in their order.
#[derive(Clone, Debug, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// Checks every entry.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = bytes;
        while !rest.is_empty() {
            Entry::take(&mut rest)?;
        }
        Ok(Self(bytes))
    }

    /// Those that go with the launch.
    pub fn sent(self) -> impl Iterator<Item = Entry<'a>> {
        self.filter(|entry| entry.scope == Scope::Sent)
    }

    /// Those that hold for a rank: its job's, its program's and its own.
    pub fn of(self, process: Process) -> impl Iterator<Item = Attribute<'a>> + Clone {
        let holds = move |entry: &Entry<'_>| match entry.owner {
            Owner::Job => true,
            Owner::App(index) => index == process.app.index,
            Owner::Rank(rank) => rank.covers(process.name.rank),
        };
        self.filter(holds).map(|entry| entry.attribute)
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = Entry<'a>;

    fn next(&mut self) -> Option<Entry<'a>> {
        loop {
            if let Some(entry) = Entry::take(&mut self.0).ok()? {
                return Some(entry);
            }
        }
    }
}
