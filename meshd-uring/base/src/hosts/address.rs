//! One `[user@]host[:number]`, after ranges are expanded.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, bail, ensure};

use crate::user_text::excerpt;

/// Lower ports need root, which leaves those numbers free to mean MPICH's slot count.
pub(super) const FIRST_PORT: u16 = 1024;
const MAX_NAME_BYTES: usize = 253;

/// What the number after the colon means.
pub(super) enum Suffix {
    None,
    Slots(u32),
    Port(u16),
}

pub(super) struct Address {
    pub user: Option<String>,
    pub name: String,
    pub suffix: Suffix,
}

pub(super) fn parse(text: &str) -> Result<Address> {
    // A user of a Windows domain has an `@` of its own.
    let (user, text) = match text.rsplit_once('@') {
        Some((name, rest)) => (Some(user(name)?), rest),
        None => (None, text),
    };
    let (name, number) = split(text)?;
    let suffix = match number.map(str::parse::<u16>) {
        None => Suffix::None,
        Some(Ok(slots @ 1..FIRST_PORT)) => Suffix::Slots(slots.into()),
        Some(Ok(port @ FIRST_PORT..)) => Suffix::Port(port),
        Some(_) => bail!("{} has no valid port; use {FIRST_PORT} to 65535", excerpt(text)),
    };
    Ok(Address { user, name: name.to_owned(), suffix })
}

/// It ends up on ssh's command line.
pub(super) fn user(name: &str) -> Result<String> {
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_' | '@')),
        "{} is not a plain user name; set it in ~/.ssh/config",
        excerpt(name)
    );
    Ok(name.to_owned())
}

fn split(text: &str) -> Result<(&str, Option<&str>)> {
    let is_ipv6 = |name: &str| name.parse::<Ipv6Addr>().is_ok();
    if is_ipv6(text) {
        return Ok((text, None));
    }
    let (name, number) = match text.rsplit_once(':') {
        Some((name, number)) if !text.ends_with(']') => (name, Some(number)),
        _ => (text, None),
    };
    match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(inner) if is_ipv6(inner) => Ok((inner, number)),
        _ => check_name(name, text).map(|()| (name, number)),
    }
}

/// A job may name a member so, though a roster may not.
pub fn is_member_id(name: &str) -> bool {
    name.parse().ok().and_then(mesh_core::MemberId::new).is_some()
}

/// Names end up on ssh's command line and in terminals, so only plain ones pass.
fn check_name(name: &str, text: &str) -> Result<()> {
    let shown = || excerpt(text);
    ensure!(!name.contains(':'), "{} is not host:port or [IPv6]:port; write one of them", shown());
    ensure!(
        name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_')),
        "{} is not a host name; start with a letter or digit, and use only those and . - _ \
         ({MAX_NAME_BYTES} at most)",
        shown()
    );
    // The resolver would take 7702 for an address, and the 010 of 10.0.0.010 for octal.
    ensure!(
        name.contains(|c: char| !c.is_ascii_digit() && c != '.')
            || name.parse::<Ipv4Addr>().is_ok()
            || is_member_id(name),
        "{} is not an IPv4 address; write four numbers from 0 to 255 with no leading zeros",
        shown()
    );
    Ok(())
}
