//! One line of a hostfile: hosts, then `key=value` options.

use anyhow::{Context, Result, bail, ensure};

use super::address::{self, Address, Suffix};
use super::{Host, Role, parse_list, ranges};
use crate::user_text::excerpt;

/// The hosts on `line`: none if it is blank or a comment.
pub(super) fn parse(line: &str) -> Result<Vec<Host>> {
    let words = words(line)?;
    let Some((list, words)) = words.split_first() else { return Ok(Vec::new()) };
    let mut options = Options::default();
    // MPICH also joins options to the host with colons.
    let mut list = list.as_str();
    let starts_option =
        |rest: &str| rest.split_once('=').is_some_and(|(key, _)| !key.contains(':'));
    while let Some((at, _)) =
        list.rmatch_indices(':').find(|(at, _)| starts_option(&list[at + 1..]))
    {
        options.set(&list[at + 1..])?;
        list = &list[..at];
    }
    for word in words {
        options.set(word)?;
    }
    if let (Some(slots), Some(most)) = (options.slots, options.max_slots) {
        ensure!(slots <= most, "slots={slots} is over max_slots={most}; change one of them");
    }

    let mut hosts =
        ranges::expand(list)?.map(|text| options.host(&text)).collect::<Result<Vec<_>>>()?;
    ensure!(!hosts.is_empty(), "{} names no host; start the line with one", excerpt(list));
    if let Some(fast) = &options.fast {
        let addresses = parse_list(fast).context("fast=")?;
        let (have, need) = (addresses.len(), hosts.len());
        ensure!(have == need, "fast= has {have} addresses for {need} hosts; give one for each");
        for (host, address) in hosts.iter_mut().zip(addresses) {
            host.fast = Some(address.to_string());
        }
    }
    Ok(hosts)
}

#[derive(Default)]
struct Options {
    slots: Option<u32>,
    max_slots: Option<u32>,
    fast: Option<String>,
    role: Option<Role>,
    setup: Option<String>,
    user: Option<String>,
}

impl Options {
    fn set(&mut self, word: &str) -> Result<()> {
        // A number alone is the count.
        let bare_count = word.bytes().all(|byte| byte.is_ascii_digit()).then_some(("slots", word));
        let Some((key, value)) = word.split_once('=').or(bare_count) else {
            bail!(
                "{} is not key=value; write one host a line, and quote a value with spaces",
                excerpt(word)
            );
        };
        let count = || {
            value
                .parse()
                .ok()
                .with_context(|| format!("{} is not a count; use 0 or more", excerpt(word)))
        };
        let repeated = match key.to_ascii_lowercase().as_str() {
            "slots" => self.slots.replace(count()?).is_some(),
            "max_slots" | "max-slots" => self.max_slots.replace(count()?).is_some(),
            "fast" | "ifhn" => self.fast.replace(value.to_owned()).is_some(),
            "role" => self.role.replace(role(value)?).is_some(),
            "setup" => self.setup.replace(command(value)?).is_some(),
            "user" | "username" => self.user.replace(address::user(value)?).is_some(),
            _ => bail!(
                "unknown key {}; use slots, max_slots, fast, role, setup or user",
                excerpt(key)
            ),
        };
        ensure!(!repeated, "{key}= is given twice; keep one");
        Ok(())
    }

    fn host(&self, text: &str) -> Result<Host> {
        let Address { mut user, name, suffix } = address::parse(text)?;
        ensure!(
            super::file::fill(&mut user, self.user.clone(), None),
            "{} has another user than user=; keep one",
            excerpt(text)
        );
        // Open MPI takes the ceiling for the count when no count is given.
        let stated = self.slots.or(self.max_slots);
        let (port, slots) = match suffix {
            Suffix::None => (None, stated),
            Suffix::Port(port) => (Some(port), stated),
            Suffix::Slots(slots) if stated.is_none() => (None, Some(slots)),
            Suffix::Slots(slots) => bail!(
                "{} means {slots} slots, and the line gives slots again; \
                 keep one, or give a port from {} up",
                excerpt(text),
                address::FIRST_PORT
            ),
        };
        let role = self.role.unwrap_or_default();
        Ok(Host { name, port, slots, fast: None, role, setup: self.setup.clone(), user })
    }
}

fn role(value: &str) -> Result<Role> {
    match value.to_ascii_lowercase().as_str() {
        "member" => Ok(Role::Member),
        "witness" => Ok(Role::Witness),
        "nonvoter" => Ok(Role::Nonvoter),
        _ => bail!("unknown role {}; use member, witness or nonvoter", excerpt(value)),
    }
}

fn command(value: &str) -> Result<String> {
    // Every host of a range gets a copy.
    const MAX_BYTES: usize = 4096;
    ensure!(value.len() <= MAX_BYTES, "setup= is over {MAX_BYTES} bytes; move it into a script");
    ensure!(!value.trim().is_empty(), "setup= is empty; give a command or remove it");
    Ok(value.to_owned())
}

/// Splits at spaces up to a `#`, minding quotes. As in Open MPI, spaces around `=` do not split.
fn words(line: &str) -> Result<Vec<String>> {
    let mut words: Vec<String> = Vec::new();
    let mut chars = line.chars().peekable();
    let (mut after_space, mut after_equals) = (true, false);
    while let Some(c) = chars.next().filter(|c| *c != '#') {
        if c.is_whitespace() {
            after_space = true;
            continue;
        }
        let continues = !after_space || after_equals || c == '=';
        let mut word = words.pop_if(|_| continues).unwrap_or_default();
        if matches!(c, '"' | '\'') {
            loop {
                match chars.next().with_context(|| format!("a {c} is left open; close it"))? {
                    close if close == c => break,
                    '\\' if c == '"' => {
                        word.push(chars.next_if(|next| matches!(next, '"' | '\\')).unwrap_or('\\'));
                    }
                    inner => word.push(inner),
                }
            }
        } else {
            word.push(c);
        }
        words.push(word);
        (after_space, after_equals) = (false, c == '=');
    }
    Ok(words)
}
