//! Why links do not form: kept for the status, and logged once.

use std::fmt::Display;
use std::time::Duration;

use mesh_core::{Instant, MemberId};

/// Longer than the wait between two attempts, so a lasting problem never lapses.
const LIFETIME: Duration = Duration::from_secs(5);
/// Strangers could otherwise fill the memory and the log.
const MAX_WITHOUT_A_MEMBER: usize = 8;

struct Problem {
    member: Option<MemberId>,
    text: String,
    seen: Instant,
}

#[derive(Default)]
pub struct Problems(Vec<Problem>);

impl Problems {
    pub fn report(&mut self, now: Instant, member: Option<MemberId>, text: impl Display) {
        let text = match member {
            Some(member) => format!("no link with member {member}: {text}"),
            None => text.to_string(),
        };
        self.0.retain(|problem| now - problem.seen < LIFETIME);
        let others = self.0.iter().filter(|problem| problem.member == member).count();
        if let Some(known) = self.0.iter_mut().find(|problem| problem.text == text) {
            known.seen = now;
        } else if member.is_some() || others < MAX_WITHOUT_A_MEMBER {
            tracing::warn!("{text}");
            self.0.push(Problem { member, text, seen: now });
        }
    }

    pub(super) fn clear(&mut self, member: MemberId) {
        self.0.retain(|problem| problem.member != Some(member));
    }

    pub fn current(&self, now: Instant) -> impl Iterator<Item = &str> {
        let current = self.0.iter().filter(move |problem| now - problem.seen < LIFETIME);
        current.map(|problem| problem.text.as_str())
    }
}
