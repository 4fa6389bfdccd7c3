//! One stream of a task's output: all of it, or its start and its end.

/// Bytes kept of each stream.
const MAX_OUTPUT: usize = 1 << 20;
const HALF: usize = MAX_OUTPUT / 2;

#[derive(Clone, Debug, Default)]
pub(super) struct Log {
    pub bytes: Vec<u8>,
    /// How many were left out after the first [`HALF`].
    pub cut: usize,
}

impl Log {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        if self.bytes.len() > MAX_OUTPUT + HALF {
            self.trim();
        }
    }

    pub(super) fn trim(&mut self) {
        if self.bytes.len() > MAX_OUTPUT {
            self.cut += self.bytes.drain(HALF..self.bytes.len() - HALF).len();
        }
    }

    /// How many were written.
    pub(super) fn len(&self) -> usize {
        self.bytes.len() + self.cut
    }

    /// What was written from `offset` on, with a note in place of what is cut.
    pub(super) fn since(&self, offset: usize) -> Vec<u8> {
        if self.cut == 0 || offset >= HALF + self.cut {
            return self.bytes.get(offset - self.cut..).unwrap_or_default().into();
        }
        let missed = HALF + self.cut - offset.max(HALF);
        let note = format!(
            "\n[mesh: {missed} bytes are cut here; a task keeps 1 MiB of a stream (MAX_OUTPUT)]\n"
        );
        [&self.bytes[offset.min(HALF)..HALF], note.as_bytes(), &self.bytes[HALF..]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_and_the_end_are_kept_and_a_follower_misses_only_what_is_cut() {
        let (mut log, all): (_, Vec<u8>) =
            (Log::default(), (0..=250).cycle().take(5 * HALF).collect());
        all.chunks(1000).for_each(|piece| log.push(piece));
        log.trim();
        let whole = log.since(0);
        assert!(whole.starts_with(&all[..HALF]) && whole.ends_with(&all[4 * HALF..]));
        assert!(String::from_utf8_lossy(&whole).contains(&format!("{} bytes are cut", 3 * HALF)));
        assert!(log.since(4 * HALF - 7).starts_with(b"\n[mesh: 7 bytes"));
        assert_eq!((log.since(all.len() - 3), log.len()), (all[all.len() - 3..].into(), all.len()));
    }
}
