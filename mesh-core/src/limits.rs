//! The bounds that hold across a fleet.

/// Members in a roster.
pub const MAX_MEMBERS: usize = 64;
/// Groups that one member takes part in at once.
pub const MAX_GROUPS: usize = 32;
/// Bytes in a group's name.
pub const MAX_GROUP_NAME: usize = 64;
/// Bytes in a round's result, and so in one part.
pub const MAX_RESULT: usize = 256 << 20;
/// Bytes of state that a group hands to a newcomer: 64 GiB, or 1 GiB with 32-bit addresses or no
/// operating system.
pub const MAX_STATE: usize = 1 << if usize::BITS > 32 && crate::IS_HOSTED { 36 } else { 30 };
/// The longest period, and the longest deadline.
pub const MAX_PERIOD: core::time::Duration = core::time::Duration::from_secs(3600);
/// Ranks in a job.
pub const MAX_RANKS: usize = 16_384;
/// Programs in a job.
pub const MAX_APPS: usize = 64;
/// Bytes in a frame. With its authentication tag it fits a Noise message of 65,535.
pub const MAX_FRAME: usize = 65_535 - 16;
/// The least room that a host offers for a frame. Every frame without a round's bytes fits it.
pub const MIN_FRAME: usize = 1024;
