//! What one shared disk would hold, worked out from what each member's own disk holds. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::Path;

use mesh_core::MemberId;

use super::renames::Rename;
use crate::files::manifest::{Entry, Hash, Kind, Manifest, lineage};

/// One member's directories at the moment of a cut.
pub(super) struct Report<'a> {
    pub member: MemberId,
    /// An open file has no hash.
    pub listing: Manifest,
    /// Since its last report.
    pub renames: &'a [Rename],
}

#[derive(Clone, Default)]
pub(super) struct Merge {
    /// Counts the merges.
    now: u64,
    /// The latest version of each path, and the merge that brought it.
    versions: BTreeMap<OsString, (Kind, u64)>,
    /// What each member last had. For an open file, that is its last closed version.
    pub listings: BTreeMap<MemberId, Manifest>,
    /// By path, the members that have removed it, each with the last merge in which it had it.
    /// That hides all at or below the path that is no newer, until the member has the path again.
    removals: HashMap<OsString, BTreeMap<MemberId, u64>>,
}

fn is_open(kind: &Kind) -> bool {
    kind.file().is_some_and(|file| file.hash == Hash::UNKNOWN)
}

/// Of two versions that come at once, the greater stays.
fn precedence(kind: &Kind) -> (bool, Option<u64>) {
    (kind.is_directory(), kind.file().map(|file| file.modified))
}

impl Merge {
    /// From a cut, of which no member has anything yet.
    pub(super) fn from_cut(cut: &Manifest) -> Self {
        let versions = cut.entries().iter().map(|it| (it.path.clone(), (it.kind.clone(), 0)));
        Self { versions: versions.collect(), ..Self::default() }
    }

    /// Returns the cut.
    pub(super) fn add(&mut self, reports: &[Report<'_>]) -> Manifest {
        self.now += 1;
        let befores: Vec<_> = reports.iter().map(|report| self.take_listing(report)).collect();
        for (report, before) in reports.iter().zip(&befores) {
            for (at, (from, to)) in report.renames.iter().enumerate() {
                let later = &report.renames[at + 1..];
                let is_below = |(at, _): (usize, _)| {
                    Path::new(&report.listing.entries()[at].path).starts_with(from)
                };
                let is_refilled =
                    report.listing.get(from).is_some() && report.listing.files().any(is_below);
                let is_reused = is_refilled || later.iter().any(|it| it.0 == *from);
                self.rename(report, before, (from, to), is_reused);
            }
        }
        self.forget_the_unreachable();
        self.cut()
    }

    /// Returns the member's listing before.
    fn take_listing(&mut self, &Report { member, ref listing, .. }: &Report<'_>) -> Manifest {
        let before = self.listings.remove(&member).unwrap_or_default();
        let mut vanished = HashSet::new();
        for gone in before.entries().iter().filter(|it| listing.get(&it.path).is_none()) {
            vanished.extend(gone.kind.file().map(|it| (it.hash, it.modified)));
            self.removals.entry(gone.path.clone()).or_default().insert(member, self.now - 1);
        }
        let mut closed = Vec::new();
        for Entry { path, kind } in listing.entries() {
            self.removals.get_mut(path).map(|members| members.remove(&member));
            let kind = if is_open(kind) { before.get(path) } else { Some(kind) };
            let Some(kind) = kind else { continue };
            // A file that was only moved may be a stale copy of another member's.
            let was_moved =
                kind.file().is_some_and(|it| vanished.contains(&(it.hash, it.modified)));
            let is_outdone = self.versions.get(path).is_some_and(|(other, when)| {
                let is_rival = *when == self.now || was_moved && before.get(path) != Some(other);
                is_rival && precedence(other) > precedence(kind)
            });
            if before.get(path) != Some(kind) && !is_outdone {
                self.versions.insert(path.clone(), (kind.clone(), self.now));
            }
            closed.push(Entry { path: path.clone(), kind: kind.clone() });
        }
        self.listings.insert(member, closed.into_iter().collect());
        before
    }

    /// What other members wrote below `from` moves too. If that name `is_reused` for other files,
    /// what is new in this merge may have been written after the rename, and stays.
    fn rename(
        &mut self,
        report: &Report<'_>,
        before: &Manifest,
        (from, to): (&OsStr, &OsStr),
        is_reused: bool,
    ) {
        let below = self
            .versions
            .range(from.to_owned()..)
            .take_while(|(path, _)| path.as_encoded_bytes().starts_with(from.as_encoded_bytes()));
        let is_carried = |(path, (kind, when)): &(&OsString, &(Kind, u64))| {
            // Its own listing says what has become of the member's own files.
            let was_own = before.get(path) == Some(kind) || report.listing.get(path) == Some(kind);
            Path::new(path).starts_with(from) && !was_own && !(is_reused && *when == self.now)
        };
        let carried: Vec<_> = below.filter(is_carried).map(|(path, _)| path.clone()).collect();
        for path in carried.into_iter().filter(|path| path != from) {
            let (kind, _) = self.versions.remove(&path).expect("it was found there");
            let moved =
                Path::new(to).join(Path::new(&path).strip_prefix(from).expect("it is below"));
            let is_newer =
                |own: &Kind| before.get(&path) == Some(own) || precedence(&kind) > precedence(own);
            if report.listing.get(moved.as_os_str()).is_none_or(is_newer) {
                self.versions.insert(moved.into(), (kind, self.now));
            }
        }
        for name in [from, to].into_iter().filter(|name| report.listing.get(name).is_none()) {
            self.removals.entry(name.into()).or_default().insert(report.member, self.now);
        }
    }

    fn is_hidden(&self, path: &OsStr, when: u64) -> bool {
        let removals = lineage(path).filter_map(|above| self.removals.get(above));
        removals.flat_map(BTreeMap::values).any(|&last| last >= when)
    }

    /// A hidden version can come back only while some member still has it.
    fn forget_the_unreachable(&mut self) {
        let mut versions = std::mem::take(&mut self.versions);
        versions.retain(|path, (kind, when)| {
            !self.is_hidden(path, *when)
                || self.listings.values().any(|it| it.get(path) == Some(kind))
        });
        let hidden = versions.iter().filter(|(path, (_, when))| self.is_hidden(path, *when));
        let needed: HashSet<_> = hidden.flat_map(|(path, _)| lineage(path)).collect();
        self.removals.retain(|path, _| needed.contains(path.as_os_str()));
        self.versions = versions;
    }

    fn cut(&self) -> Manifest {
        let mut visible = BTreeMap::new();
        for (path, (kind, _)) in
            self.versions.iter().filter(|(path, it)| !self.is_hidden(path, it.1))
        {
            visible.insert(path.as_os_str(), kind);
            for above in lineage(path).skip(1) {
                if visible.get(above).is_some_and(|kind| kind.is_directory()) {
                    break;
                }
                visible.insert(above, &Kind::USUAL_DIRECTORY);
            }
        }
        visible
            .into_iter()
            .map(|(path, kind)| Entry { path: path.into(), kind: kind.clone() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::manifest::FileInfo;

    /// `name=3` is a file in its third version, `name=0` is an open file, and `a>b` is a rename.
    fn add(merge: &mut Merge, disks: [&str; 2]) -> String {
        let entries = |word: &str| {
            let (path, version) = word.split_once('=').unwrap_or((word, ""));
            let mut entries: Vec<_> = lineage(path.as_ref())
                .map(|it| Entry { path: it.into(), kind: Kind::USUAL_DIRECTORY })
                .collect();
            if let Ok(version) = version.parse::<u8>() {
                let (hash, modified) = (Hash([version; 32]), version.into());
                entries[0].kind = Kind::File(FileInfo { hash, len: 1, modified, mode: 0o644 });
            }
            entries
        };
        let renames = disks.map(|disk| {
            let renames = disk.split_whitespace().filter_map(|word| word.split_once('>'));
            renames.map(|(from, to)| (from.into(), to.into())).collect::<Vec<Rename>>()
        });
        let reports = [0, 1].map(|at| Report {
            member: MemberId::new(at).unwrap(),
            listing: disks[at]
                .split_whitespace()
                .filter(|it| !it.contains('>'))
                .flat_map(entries)
                .collect(),
            renames: &renames[at],
        });
        let cut = merge.add(&reports);
        let shown = cut
            .files()
            .map(|(at, it)| format!("{}={}", cut.entries()[at].path.display(), it.hash.0[0]));
        shown.collect::<Vec<_>>().join(" ")
    }

    fn script(steps: &[([&str; 2], &str)]) {
        let mut merge = Merge::default();
        for (disks, expected) in steps {
            assert_eq!(add(&mut merge, *disks), *expected, "{disks:?}");
        }
    }

    #[test]
    fn the_last_write_to_a_path_wins_and_its_removal_uncovers_no_older_one() {
        script(&[
            (["a=1", "a=2 b=1"], "a=2 b=1"),
            (["a=3", "a=2 b=1"], "a=3 b=1"),
            (["", "a=2 b=1"], "b=1"),
        ]);
    }

    #[test]
    fn an_open_file_counts_as_it_was_when_it_was_last_closed() {
        script(&[
            (["log=0 a=1", ""], "a=1"),
            (["log=0 a=0", ""], "a=1"),
            (["log=1 a=2", ""], "a=2 log=1"),
        ]);
    }

    #[test]
    fn removing_a_directory_takes_the_other_members_files_with_it() {
        script(&[
            (["1/a=1", "1/b=1"], "1/a=1 1/b=1"),
            (["2/a=2", "1/b=1 2/b=2"], "2/a=2 2/b=2"),
            (["2/a=2", "1/b=1 2/b=2 c=1"], "2/a=2 2/b=2 c=1"),
        ]);
    }

    #[test]
    fn a_member_that_is_late_to_empty_a_directory_loses_nothing_of_the_others() {
        script(&[
            (["d/a=1", "d/b=1"], "d/a=1 d/b=1"),
            (["d/a=2", "d/b=1"], "d/a=2 d/b=1"),
            (["d/a=2", ""], ""),
            (["d/a=2", "d/b=2"], "d/a=2 d/b=2"),
        ]);
    }

    #[test]
    fn renaming_a_directory_takes_the_other_members_files_along() {
        script(&[
            (["tmp/a=1", "tmp/b=1"], "tmp/a=1 tmp/b=1"),
            (["tmp>1 1/a=1", "tmp/b=1"], "1/a=1 1/b=1"),
            // No listing has seen this one under its first name.
            (["tmp>2 1/a=1 2/a=2", "tmp/b=2"], "1/a=1 1/b=1 2/a=2 2/b=2"),
            (["2/a=2 tmp/a=0", "tmp/b=0"], "2/a=2 2/b=2"),
        ]);
    }

    #[test]
    fn a_name_that_is_made_again_at_once_still_takes_the_other_members_files_along() {
        script(&[
            (["tmp>1 1/a=1 tmp", "tmp/b=1"], "1/a=1 1/b=1"),
            (["tmp>2 1/a=1 2/a=2 tmp", "tmp/b=2"], "1/a=1 1/b=1 2/a=2 2/b=2"),
        ]);
    }

    #[test]
    fn a_stale_copy_of_a_shard_that_is_renamed_does_not_replace_the_one_that_was_written_again() {
        let restored = (["tmp/a=1 tmp/b=1"; 2], "tmp/a=1 tmp/b=1");
        let renamed = (["tmp>5 5/a=2 5/b=1", "tmp/a=1 tmp/b=2"], "5/a=2 5/b=2");
        let both = (["5/a=2 5/b=1", "tmp>5 5/a=1 5/b=2"], "5/a=2 5/b=2");
        script(&[restored, renamed, both]);
        script(&[
            restored,
            (["tmp/a=2 tmp/b=1", "tmp/a=1 tmp/b=2"], "tmp/a=2 tmp/b=2"),
            renamed,
            both,
        ]);
        script(&[restored, (["tmp>5 5/a=2 5/b=1", "tmp>5 5/a=1 5/b=2"], "5/a=2 5/b=2")]);
    }

    #[test]
    fn each_member_may_rename_its_own_directory() {
        script(&[
            (["tmp>1 1/a=1", "tmp/b=1"], "1/a=1 1/b=1"),
            (["1/a=1", "tmp>1 1/b=1"], "1/a=1 1/b=1"),
            (["tmp>2 2/a=2", "tmp>2 2/b=2"], "2/a=2 2/b=2"),
        ]);
    }
}
