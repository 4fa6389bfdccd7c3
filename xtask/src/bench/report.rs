//! A suite's figures as Markdown, for the terminal and for their place in docs/.

use std::fs;

use anyhow::{Context, Result};

#[derive(Default)]
pub(super) struct Report(String);

impl Report {
    pub(super) fn line(&mut self, line: impl AsRef<str>) {
        println!("{}", line.as_ref());
        self.0 += line.as_ref();
        self.0 += "\n";
    }

    /// Starts a table with the columns in `head`, which ` | ` divides.
    pub(super) fn table(&mut self, head: &str) {
        if !self.0.is_empty() {
            self.line("");
        }
        self.row(head);
        self.line(format!("|{}", "---|".repeat(head.split(" | ").count())));
    }

    pub(super) fn row(&mut self, cells: impl AsRef<str>) {
        self.line(format!("| {} |", cells.as_ref()));
    }

    /// Replaces what lies between `<!-- SUITE -->` and `<!-- end -->` in the page that has them.
    pub(super) fn record(&self, suite: &str) -> Result<()> {
        let mark = format!("<!-- {suite} -->\n");
        let pages =
            ["performance", "failures"].map(|page| crate::root().join(format!("docs/{page}.md")));
        let find =
            |path| Some((path, fs::read_to_string(path).ok().filter(|page| page.contains(&mark))?));
        let (path, page) =
            pages.iter().find_map(find).with_context(|| format!("no page has {mark}"))?;
        let (before, rest) = page.split_once(&mark).context("it has the mark")?;
        let (_, after) = rest.split_once("<!-- end -->").context("the mark has no end")?;
        Ok(fs::write(path, format!("{before}{mark}{}<!-- end -->{after}", self.0))?)
    }
}
