//! The lives of a job, its nodes and its ranks.

macro_rules! machine {
    ($(#[$about:meta])* $type:ident {
        $($(#[$meaning:meta])* $state:ident $name:literal => [$($next:ident),*],)*
    }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $type {
            $($(#[$meaning])* $state,)*
        }

        impl $type {
            /// As `mesh jobs` shows it.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$state => $name,)* }
            }

            const fn successors(self) -> &'static [Self] {
                match self { $(Self::$state => &[$(Self::$next),*],)* }
            }

            /// Whether no state follows it.
            pub const fn is_final(self) -> bool {
                self.successors().is_empty()
            }

            /// Goes on to `next` if that may follow, and says whether it did. News can be late, as
            /// that of a rank's start is once its node is lost.
            pub fn advance(&mut self, next: Self) -> bool {
                let follows = self.successors().contains(&next);
                if follows {
                    *self = next;
                }
                follows
            }
        }
    };
}

machine! {
    /// How far a job has come.
    JobState {
        /// It has no nodes yet, or none again.
        #[default]
        Waiting "waiting" => [Launching, Failed, Killed],
        /// It has its slots, and not every rank has started.
        Launching "launching" => [Running, Stopping],
        /// Every rank has started.
        Running "running" => [Stopping],
        /// Its ranks are being ended and cleared away.
        Stopping "stopping" => [Waiting, Succeeded, Failed, Killed],
        /// Every rank exited with 0.
        Succeeded "succeeded" => [],
        /// A rank or a node failed, or its time ran out.
        Failed "failed" => [],
        /// Somebody stopped it.
        Killed "killed" => [],
    }
}

machine! {
    /// How a member stands in a job.
    NodeState {
        /// It has set slots aside.
        #[default]
        Reserved "reserved" => [Running, Done, Lost],
        /// It has started its ranks.
        Running "running" => [Silent, Done, Lost],
        /// Nothing is heard of it, and the grace period runs.
        Silent "silent" => [Running, Done, Lost],
        /// Nothing of the job is left on it.
        Done "done" => [],
        /// It died, or stayed silent.
        Lost "lost" => [],
    }
}

machine! {
    /// How far a rank has come.
    RankState {
        /// It has no process yet.
        #[default]
        Pending "pending" => [Running, Killed, Lost],
        /// It has a process.
        Running "running" => [Connected, Exited, Failed, Killed, Lost],
        /// It has begun PMI or PMIx, and others may depend on it.
        Connected "connected" => [Finalized, Failed, Killed, Lost],
        /// It has ended that. A script may begin it again.
        Finalized "finalized" => [Connected, Exited, Failed, Killed, Lost],
        /// It ended well.
        Exited "exited" => [],
        /// It ended badly, and not by the coordinator's hand.
        Failed "failed" => [],
        /// The coordinator ended it.
        Killed "killed" => [],
        /// Its node is lost.
        Lost "lost" => [],
    }
}

/// How a rank ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited.
    Code(u8),
    /// A signal ended it.
    Signal(u8),
    /// It asked for the job to be ended with this code.
    Abort(i32),
}

impl Exit {
    /// As a shell would give it. An abort with a multiple of 256 does not pass for success.
    pub const fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal | 128,
            Self::Abort(code) => match code.to_le_bytes()[0] {
                0 if code != 0 => 1,
                low => low,
            },
        }
    }
}

/// What is known of a rank beyond its place in the map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// How far it has come.
    pub state: RankState,
    /// Its number among the ranks of all jobs on its member.
    pub node_rank: u32,
    /// How it ended.
    pub exit: Option<Exit>,
}

impl Standing {
    /// Takes the first news of its end. One that is still connected fails even with 0, since the
    /// others would wait for it for ever.
    pub fn end(&mut self, exit: Exit, by_coordinator: bool) {
        let is_well = exit == Exit::Code(0) && self.state != RankState::Connected;
        let next = match (is_well, by_coordinator) {
            (true, _) => RankState::Exited,
            (false, true) => RankState::Killed,
            (false, false) => RankState::Failed,
        };
        if self.state.advance(next) {
            self.exit = Some(exit);
        }
    }
}
