//! Slurm's ranges: `rack[1-2]n[01-03,07]`.

use anyhow::{Context, Result, ensure};

use super::MAX_HOSTS;
use crate::user_text::excerpt;

/// The names in `list`, in order. They are counted before any is made.
pub(super) fn expand(list: &str) -> Result<impl Iterator<Item = String>> {
    let patterns = items(list).map(Pattern::parse).collect::<Result<Vec<_>>>()?;
    let count = patterns.iter().map(Pattern::count).fold(0, u64::saturating_add);
    ensure!(
        count <= MAX_HOSTS as u64,
        "{} is over the limit of {MAX_HOSTS} hosts; narrow its ranges",
        excerpt(list)
    );
    Ok(patterns.into_iter().flat_map(|pattern| (0..pattern.count()).map(move |n| pattern.name(n))))
}

/// Cuts at the commas and spaces outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let ends_item = move |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    list.split(ends_item).filter(|item| !item.is_empty())
}

struct Pattern<'a> {
    groups: Vec<Group<'a>>,
    tail: &'a str,
}

/// One pair of brackets, and the text before it.
struct Group<'a> {
    prefix: &'a str,
    ranges: Vec<Range>,
    count: u64,
}

struct Range {
    first: u64,
    count: u64,
    /// The first number sets the padding for all.
    digits: usize,
    /// How many numbers the group has before this range.
    offset: u64,
}

impl<'a> Pattern<'a> {
    fn parse(item: &'a str) -> Result<Pattern<'a>> {
        // The brackets around an IPv6 address are text.
        let mut literal = match item.split_once(']') {
            Some((address, _))
                if address.split_once('[').is_some_and(|(user, inside)| {
                    (user.is_empty() || user.ends_with('@')) && inside.contains(':')
                }) =>
            {
                address.len()
            }
            _ => 0,
        };
        let (mut groups, mut tail) = (Vec::new(), item);
        while let Some(open) = tail[literal..].find('[').map(|at| at + literal) {
            let (inside, rest) = tail[open + 1..]
                .split_once(']')
                .with_context(|| format!("{} leaves a [ open; close it with ]", excerpt(item)))?;
            groups.push(Group::parse(&tail[..open], inside).with_context(|| {
                format!("{} has a bad range; write rising numbers, like [01-04,7]", excerpt(item))
            })?);
            (tail, literal) = (rest, 0);
        }
        Ok(Pattern { groups, tail })
    }

    fn count(&self) -> u64 {
        self.groups.iter().map(|group| group.count).fold(1, u64::saturating_mul)
    }

    /// The last group changes fastest.
    fn name(&self, mut index: u64) -> String {
        let mut pieces = vec![self.tail.to_owned()];
        for group in self.groups.iter().rev() {
            pieces.push(group.piece(index % group.count));
            index /= group.count;
        }
        pieces.into_iter().rev().collect()
    }
}

impl<'a> Group<'a> {
    fn parse(prefix: &'a str, inside: &str) -> Option<Group<'a>> {
        let mut group = Group { prefix, ranges: Vec::new(), count: 0 };
        for range in inside.split(',').map(str::trim) {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (number(low)?, number(high)?);
            let count = last.checked_sub(first)?.saturating_add(1);
            group.ranges.push(Range { first, count, digits: low.len(), offset: group.count });
            group.count = group.count.saturating_add(count);
        }
        Some(group)
    }

    fn piece(&self, index: u64) -> String {
        let range = &self.ranges[self.ranges.partition_point(|r| r.offset + r.count <= index)];
        format!("{}{:02$}", self.prefix, range.first + (index - range.offset), range.digits)
    }
}

fn number(text: &str) -> Option<u64> {
    const MAX_DIGITS: usize = 20;
    text.parse().ok().filter(|_| text.len() <= MAX_DIGITS && !text.starts_with('+'))
}
