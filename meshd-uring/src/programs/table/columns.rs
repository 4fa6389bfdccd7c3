//! `--columns`: the columns of a table that are read.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use meshd_base::user_text::excerpt;

#[derive(Clone, Debug)]
pub(crate) struct Columns(Vec<Choice>);

#[derive(Clone, Debug)]
enum Choice {
    /// Counted from 1, up to the last column if there is no end.
    Range(usize, Option<usize>),
    Name(String),
}

impl FromStr for Columns {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let choice = |text: &str| {
            ensure!(!text.is_empty(), "write it like 1-4,7 or width,height");
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let choice = match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) => Choice::Range(first, Some(last)),
                (Ok(first), _) if last.is_empty() => Choice::Range(first, None),
                _ => return Ok(Choice::Name(text.into())),
            };
            match choice {
                Choice::Range(0, _) => bail!("columns count from 1"),
                Choice::Range(first, Some(last)) if last < first => {
                    bail!("write {last}-{first} for {text}")
                }
                _ => Ok(choice),
            }
        };
        list.split(',').map(str::trim).map(choice).collect::<Result<_>>().map(Self)
    }
}

impl Columns {
    pub(super) fn has_names(&self) -> bool {
        self.0.iter().any(|choice| matches!(choice, Choice::Name(_)))
    }

    /// Their places from 0, in a table of that `width` whose header has `names`, if it has one.
    pub(super) fn find(&self, width: usize, names: &[&str]) -> Result<Vec<usize>> {
        let mut places = Vec::new();
        for choice in &self.0 {
            match *choice {
                Choice::Range(first, last) => {
                    let last = last.unwrap_or(width.max(first));
                    ensure!(
                        last <= width,
                        "it has {width} columns, and --columns asks for column {last}"
                    );
                    places.extend(first - 1..last);
                }
                Choice::Name(ref name) => {
                    let mut found = (0..names.len()).filter(|&at| names[at] == name);
                    places.push(found.next().with_context(|| {
                        format!("no column is called {}; give --columns its name in the header, or its number", excerpt(name))
                    })?);
                    ensure!(
                        found.next().is_none(),
                        "several columns are called {}; give --columns a number",
                        excerpt(name)
                    );
                }
            }
        }
        Ok(places)
    }
}
