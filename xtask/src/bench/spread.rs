//! One figure from several runs.

use std::fmt;

#[derive(Clone, Default)]
pub(super) struct Spread(Vec<f64>);

impl Spread {
    pub(super) fn add(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    pub(super) fn median(&self) -> f64 {
        self.0[self.0.len() / 2].midpoint(self.0[(self.0.len() - 1) / 2])
    }

    /// Where the true median lies, with 95% confidence. It takes nothing for granted about the distribution.
    pub(super) fn median_bounds(&self) -> [f64; 2] {
        let count = self.0.len();
        // How many values lie below it is binomial, with a deviation of half the root of the count.
        let beyond = count.saturating_sub(2 * count.isqrt() + 2) / 2;
        [self.0[beyond], self.0[count - 1 - beyond]]
    }
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut spread = Self::default();
        values.into_iter().for_each(|value| spread.add(value));
        spread
    }
}

impl fmt::Display for Spread {
    /// The median, and the range.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, least, most) = (self.median(), self.0[0], self.0[self.0.len() - 1]);
        let digits = f.precision().unwrap_or(usize::from(median < 100.0));
        write!(f, "{median:.digits$} ({least:.digits$}-{most:.digits$})")
    }
}
