-- Tables that a database of the first release lacks, and gets when it is opened.

-- No task of the batch from this index on has been started.
CREATE TABLE IF NOT EXISTS cleared (batch INTEGER PRIMARY KEY, below INTEGER NOT NULL);

-- agents:       JSON, the whereabouts of those that may have tasks
-- joined TOKEN: that member's own queue is in this one
CREATE TABLE IF NOT EXISTS queue_facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
