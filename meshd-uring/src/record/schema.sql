-- Version 1. These two are this member's own. All other tables are the same in every copy.

-- `entry` is Raft's Entry, in protobuf. Its data is a change, as change.rs has it.
CREATE TABLE raft_log (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);

-- identity: JSON, with this voter's id and the record's founding
-- hard:     Raft's HardState
-- applied:  Raft's SnapshotMetadata of the last entry that the other tables show
-- roster:   JSON, the hosts among which it last had a leader
CREATE TABLE raft_state (name TEXT PRIMARY KEY, value BLOB NOT NULL);
