//! The `--set` values of a program, which asks for each by name as it plans.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Error, Result, anyhow, bail, ensure};
use meshd_base::user_text::excerpt;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// Each must be one that the program has.
    pub given: Vec<(String, String)>,
    /// Those of an earlier edition, which count where the program still has them.
    pub inherited: Vec<(String, String)>,
}

impl From<Vec<(String, String)>> for Settings {
    fn from(given: Vec<(String, String)>) -> Self {
        Self { given, inherited: Vec::new() }
    }
}

/// What a plan has asked of the settings so far.
pub(super) struct Inquiry<'a> {
    settings: &'a Settings,
    asked: Vec<String>,
    used: Vec<(String, String)>,
    first_error: Option<Error>,
    /// The plan's own reason, after which it may have stopped asking.
    pub refusal: Option<String>,
}

impl<'a> Inquiry<'a> {
    pub(super) fn new(settings: &'a Settings) -> Self {
        Self { settings, asked: Vec::new(), used: Vec::new(), first_error: None, refusal: None }
    }

    /// Always within `range`, so that the program need not check. [`Self::finish`] reports errors.
    pub(super) fn number<T: FromStr + PartialOrd + Debug + Copy>(
        &mut self,
        [name, meaning, kind]: [&str; 3],
        usual: T,
        range: RangeInclusive<T>,
    ) -> T {
        self.asked.push(name.into());
        let mut all = self.settings.given.iter().chain(&self.settings.inherited);
        let given = all.find(|(key, _)| key == name);
        self.used.extend(given.cloned());
        let value = given.map_or(Some(usual), |(_, text)| text.trim().parse().ok());
        value.filter(|value| range.contains(value)).unwrap_or_else(|| {
            let shown = given.map_or(format!("{usual:?}, its default"), |(_, text)| excerpt(text));
            let (least, most) = range.into_inner();
            self.first_error.get_or_insert(anyhow!(
                "{name} ({meaning}) cannot be {shown}: \
                 use --set {name}=N with {kind} from {least:?} to {most:?}"
            ));
            least
        })
    }

    /// Returns the settings that count.
    pub(super) fn finish(self, program: &str) -> Result<Vec<(String, String)>> {
        if let Some(reason) = self.refusal {
            bail!("{program}: {reason}");
        }
        let given = &self.settings.given;
        // A misspelt name comes first, because it explains why a default was used.
        for (index, (key, _)) in given.iter().enumerate() {
            if !self.asked.contains(key) {
                let known =
                    if self.asked.is_empty() { "none".into() } else { self.asked.join(", ") };
                bail!("{program} has no setting {}: its settings are {known}", excerpt(key));
            }
            let repeated = given[..index].iter().any(|(earlier, _)| earlier == key);
            ensure!(!repeated, "{key} is set twice: keep one");
        }
        self.first_error.map_or(Ok(self.used), Err)
    }
}
