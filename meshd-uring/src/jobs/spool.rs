//! A detached job's output on one member: a file for each process that writes some, in pieces with their times.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bytesize::ByteSize;
use meshd_client::control::frame::MAX_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::exec::Stream;

/// In a state directory.
const LOGS: &str = "logs";
/// In place of a rank, for a line of mesh's own.
const NOBODY: u32 = u32::MAX;
/// Between two looks at whether the file is still there.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// After the disk was full, it is left this much for the record.
const LEAST_ROOM: u64 = 1 << 20;

/// The front of a piece.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// Since 1970. A power cut may leave zeros.
    time_us: U64,
    rank: U32,
    len: U32,
    is_error: u8,
}

pub(super) struct Piece {
    pub time_us: u64,
    pub rank: Option<u32>,
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

pub(super) fn now_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |it| it.as_micros().try_into().unwrap_or(u64::MAX))
}

impl Piece {
    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        let head = Head {
            time_us: self.time_us.into(),
            rank: self.rank.unwrap_or(NOBODY).into(),
            len: u32::try_from(self.bytes.len()).map_err(io::Error::other)?.into(),
            is_error: (self.stream == Stream::Err).into(),
        };
        to.write_all(&[head.as_bytes(), &self.bytes].concat())
    }

    /// What [`read`](Self::read) takes for the end.
    pub(super) fn write_end(mut to: impl Write) -> io::Result<()> {
        to.write_all(Head::new_zeroed().as_bytes())
    }

    pub(super) fn read(mut from: impl Read) -> io::Result<Option<Self>> {
        let mut head = Head::new_zeroed();
        from.read_exact(head.as_mut_bytes())?;
        if head.time_us == 0 || head.len.get() as usize > MAX_BLOCK {
            return Ok(None);
        }
        let mut bytes = vec![0; head.len.get() as usize];
        from.read_exact(&mut bytes)?;
        let stream = if head.is_error == 0 { Stream::Out } else { Stream::Err };
        let rank = Some(head.rank.get()).filter(|&it| it != NOBODY);
        Ok(Some(Self { time_us: head.time_us.get(), rank, stream, bytes }))
    }
}

pub(super) fn directory(state_dir: &Path, job: &str) -> PathBuf {
    state_dir.join(LOGS).join(job)
}

/// A full disk must not end days of work, so it counts what it cannot keep.
pub(super) struct Spool {
    path: PathBuf,
    /// With its length. It is made for the first piece.
    file: Option<(File, u64)>,
    check_at: Instant,
    /// The bytes that are missing: since the last piece that was kept, and in all.
    gap: u64,
    lost: u64,
    /// Why, and whether that was for lack of room.
    failure: Option<(String, bool)>,
}

impl Spool {
    pub(super) fn new(state_dir: &Path, job: &str, member: usize) -> Self {
        let name = format!("{member}-{}", hex::encode(meshd_base::random::bytes::<4>()));
        let path = directory(state_dir, job).join(name);
        Self { path, file: None, check_at: Instant::now(), gap: 0, lost: 0, failure: None }
    }

    /// A line for the user, if any output is missing.
    pub(super) fn missing(&self) -> Option<String> {
        let (why, _) = self.failure.as_ref()?;
        Some(format!("{} of the job's output is missing: {why}", ByteSize(self.lost)))
    }

    pub(super) fn add(&mut self, rank: Option<u32>, stream: Stream, bytes: &[u8]) {
        let is_full =
            self.gap > 0 && self.failure.as_ref().is_some_and(|it| it.1) && !self.has_room();
        let written = if is_full { Ok(()) } else { self.write(rank, stream, bytes) };
        if is_full || written.is_err() {
            self.gap += bytes.len() as u64;
            self.lost += bytes.len() as u64;
        }
        if let Err(error) = written {
            self.failure = Some((error.to_string(), error.kind() == io::ErrorKind::StorageFull));
        }
    }

    fn has_room(&self) -> bool {
        let disk = self.path.ancestors().find_map(|it| rustix::fs::statvfs(it).ok());
        disk.is_some_and(|it| it.f_bavail * it.f_frsize >= LEAST_ROOM)
    }

    fn write(&mut self, rank: Option<u32>, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        let (now, time_us, mut all) = (Instant::now(), now_us(), Vec::new());
        let mut note = |line: String| {
            Piece { time_us, rank: None, stream: Stream::Err, bytes: line.into() }.write(&mut all)
        };
        if now >= self.check_at {
            self.check_at = now + CHECK_PERIOD;
            if self
                .file
                .take_if(|(file, _)| file.metadata().is_ok_and(|it| it.nlink() == 0))
                .is_some()
            {
                note("mesh: the earlier output was removed with its folder\n".into())?;
            }
        }
        if self.gap > 0 {
            note(format!("mesh: here {} of output is missing\n", ByteSize(self.gap)))?;
        }
        Piece { time_us, rank, stream, bytes: bytes.into() }.write(&mut all)?;
        if self.file.is_none() {
            let folder = self.path.parent().expect("it is in a folder");
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            self.file = Some((File::create(&self.path)?, 0));
        }
        let (file, len) = self.file.as_mut().expect("it has just been made");
        file.write_all_at(&all, *len).inspect_err(|_| _ = file.set_len(*len))?;
        (*len, self.gap) = (*len + all.len() as u64, 0);
        Ok(())
    }
}

/// Reads what a member's processes have spooled, a little more at each call.
pub(super) struct Reader {
    directory: PathBuf,
    /// Members that share a state directory each give their own.
    prefix: String,
    /// How much of each file has been given.
    given: BTreeMap<PathBuf, u64>,
}

impl Reader {
    /// `member` is the id under which they were written.
    pub(super) fn new(state_dir: &Path, job: &str, member: usize) -> Self {
        Self {
            directory: directory(state_dir, job),
            prefix: format!("{member}-"),
            given: BTreeMap::new(),
        }
    }

    /// The pieces that are new, in the order of their times.
    pub(super) fn read(&mut self, mut take: impl FnMut(Piece) -> io::Result<()>) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(self.prefix.as_bytes()) {
                let (path, len) = (entry.path(), entry.metadata()?.len());
                let given = self.given.get(&path).copied().unwrap_or(0);
                files.extend((len > given).then_some((path, given, len)));
            }
        }
        // Each is opened only when its turn comes, since a job may have had a thousand attempts.
        let open = |(path, given, len): &(PathBuf, u64, u64)| {
            let mut file = File::open(path)?;
            file.seek(io::SeekFrom::Start(*given))?;
            io::Result::Ok(BufReader::new(file.take(len - given)))
        };
        let (mut turns, mut opened) = (BinaryHeap::new(), BTreeMap::new());
        for (at, file) in files.iter().enumerate() {
            turns.extend(
                Piece::read(open(file)?).ok().flatten().map(|it| Reverse((it.time_us, at))),
            );
        }
        while let Some(Reverse((_, at))) = turns.pop() {
            let (piece, mut file) = match opened.remove(&at) {
                Some(next) => next,
                None => open(&files[at])
                    .map(|mut file| (Piece::read(&mut file).ok().flatten(), file))?,
            };
            let Some(piece) = piece else { continue };
            files[at].1 += (size_of::<Head>() + piece.bytes.len()) as u64;
            self.given.insert(files[at].0.clone(), files[at].1);
            take(piece)?;
            if let Ok(Some(next)) = Piece::read(&mut file) {
                turns.push(Reverse((next.time_us, at)));
                opened.insert(at, (Some(next), file));
            }
        }
        Ok(())
    }
}
