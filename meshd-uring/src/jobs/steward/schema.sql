-- The detached jobs. All that is TEXT but the id is JSON.
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    ticket INTEGER NOT NULL, -- its place in the line
    is_over INTEGER NOT NULL,
    signal INTEGER, -- the one with which a user has ended it
    summary TEXT NOT NULL,
    record TEXT NOT NULL, -- as `mesh jobs JOB --json` prints it
    progress TEXT NOT NULL,
    submission TEXT NOT NULL,
    attributes BLOB NOT NULL -- empty once it is over
);

-- A host is an entry of the roster.
CREATE TABLE drains (host TEXT PRIMARY KEY, is_drained INTEGER NOT NULL);
