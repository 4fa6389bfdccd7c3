//! Giving a job's tree what earlier jobs from its directory wrote, wherever they ran.
//!
//! Jobs that overlap have separate trees. The writes in an idle one are moved into the new job's
//! tree. A busy one lends copies of the files that were there before its job began.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::aside::Aside;
use super::directory::There;
use super::manifest::{Kind, Manifest};
use super::staging::{draft_beside, set_attributes};
use super::trees::{Place, Tree, forget_manifest};
use super::walk::{Found, Walk, open_file, remove_tree, unless_gone, unlock_tree};

/// Beside a tree: the copies in it, without their hashes.
fn borrowed_list(root: &Path) -> PathBuf {
    root.with_extension("borrowed")
}

pub(super) fn gather(place: &Place<'_>, tree: &mut Tree, aside: &mut Aside) -> Result<()> {
    return_borrowed(tree)?;
    let others = place.roots()?.into_iter().filter(|root| *root != tree.directory.root);
    let (idle, busy): (Vec<_>, Vec<_>) = others.partition(|root| Place::is_idle(root));
    for root in idle {
        absorb(tree, place.open(&root)?, aside)?;
    }
    let mut borrowed = Vec::new();
    for root in busy {
        let mut lender = place.open(&root)?;
        for found in writes(&mut lender)?.into_iter().filter(|it| it.stamp.changed <= lender.began)
        {
            if borrow(tree, &root, &found).with_context(|| format!("cannot copy from {root:?}"))? {
                borrowed.push(found.entry);
            }
        }
    }
    if !borrowed.is_empty() {
        fs::write(borrowed_list(&tree.directory.root), Manifest::from_iter(borrowed).encode())?;
    }
    Ok(())
}

/// Removes the copies that nobody has written to, since the tree that lent them has the last word.
pub(super) fn return_borrowed(tree: &mut Tree) -> Result<()> {
    let list = borrowed_list(&tree.directory.root);
    let Some(bytes) = unless_gone(fs::read(&list))? else { return Ok(()) };
    for entry in Manifest::decode(&bytes).unwrap_or_default().entries().iter().rev() {
        if matches!(tree.directory.look(&entry.path)?, There::Found(found) if found.entry == *entry)
        {
            tree.directory.remove(entry)?;
        }
    }
    Ok(fs::remove_file(list)?)
}

fn is_as_sent(tree: &mut Tree, found: &Found) -> bool {
    tree.manifest.get(&found.entry.path).is_some_and(|sent| tree.directory.is_same(found, sent))
}

/// All in the tree that did not come with its snapshot.
pub(super) fn writes(tree: &mut Tree) -> Result<Vec<Found>> {
    let mut found = Walk::of(&tree.directory.root)?.found;
    found.retain(|found| !is_as_sent(tree, found));
    Ok(found)
}

/// Says whether they are all directories.
fn make_parents(tree: &mut Tree, path: &OsStr) -> Result<bool> {
    if tree.directory.reach(path).is_ok() {
        return Ok(true);
    }
    let Some(parent) = Path::new(path).parent().map(Path::as_os_str) else { return Ok(false) };
    Ok(make_parents(tree, parent)? && fs::create_dir(tree.directory.reach(parent)?).is_ok())
}

/// Moves the writes of `other` into `tree`, and removes it. Of two versions, the later stays.
fn absorb(tree: &mut Tree, mut other: Tree, aside: &mut Aside) -> Result<()> {
    unlock_tree(&other.directory.root);
    return_borrowed(&mut other)?;
    for found in writes(&mut other)? {
        let path = &found.entry.path;
        if matches!(other.directory.look(path)?, There::Nothing) {
            continue;
        } else if !make_parents(tree, path)? {
            aside.take(&mut other.directory, path)?;
            continue;
        }
        if let There::Found(own) = tree.directory.look(path)? {
            let mut kind = found.entry.kind.clone();
            if let Kind::File(file) = &mut kind {
                file.hash = other.directory.hash(&found).unwrap_or(file.hash);
            }
            let has_directory = own.entry.kind.is_directory() || kind.is_directory();
            let was_sent = is_as_sent(tree, &own);
            if tree.directory.is_same(&own, &kind) && (has_directory || !was_sent) {
                continue;
            } else if has_directory || !was_sent && own.stamp.modified > found.stamp.modified {
                aside.take(&mut other.directory, path)?;
                continue;
            } else if !was_sent {
                aside.take(&mut tree.directory, path)?;
            }
        }
        let to = tree.directory.reach(path)?;
        let moved = match found.entry.kind {
            Kind::Directory { .. } => fs::create_dir(to),
            _ => fs::rename(other.directory.reach(path)?, to),
        };
        moved.with_context(|| format!("cannot move {:?}", other.directory.root.join(path)))?;
    }
    let root = &other.directory.root;
    remove_tree(root);
    Ok(forget_manifest(root)?)
}

/// Says whether a copy was made.
fn borrow(tree: &mut Tree, lender: &Path, found: &Found) -> Result<bool> {
    let path = &found.entry.path;
    if !make_parents(tree, path)? || !matches!(tree.directory.look(path)?, There::Nothing) {
        return Ok(false);
    }
    let to = tree.directory.reach(path)?;
    match &found.entry.kind {
        Kind::Directory { .. } => fs::create_dir(to)?,
        Kind::Link(target) => std::os::unix::fs::symlink(target, to)?,
        Kind::File(file) => {
            let Some(mut from) = unless_gone(open_file(&lender.join(path)))? else {
                return Ok(false);
            };
            let mut draft = draft_beside(&to)?;
            io::copy(&mut from, draft.as_file_mut())?;
            if !found.stamp.fits(&from) {
                return Ok(false);
            }
            set_attributes(draft.as_file(), file)?;
            draft.persist(to)?;
        }
    }
    Ok(true)
}
