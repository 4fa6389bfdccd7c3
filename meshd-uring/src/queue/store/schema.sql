-- Version 1. A key is a batch's id times 2^32, plus a task's index in that batch.

CREATE TABLE apps (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, weight REAL NOT NULL);

CREATE TABLE versions (
    app TEXT NOT NULL,
    platform TEXT NOT NULL, -- empty for any
    plan_class TEXT NOT NULL,
    command BLOB NOT NULL, -- a NUL between words
    UNIQUE (app, platform, plan_class)
);

CREATE TABLE batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    recipe TEXT NOT NULL, -- JSON
    submitted TEXT NOT NULL,
    tasks INTEGER, -- null until all its lines are here
    succeeded INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    is_cancelled INTEGER NOT NULL DEFAULT 0,
    attributes BLOB NOT NULL -- as a job's
);

-- The key is that of the first line.
CREATE TABLE lines (key INTEGER PRIMARY KEY, text BLOB NOT NULL);

CREATE TABLE tasks (
    key INTEGER PRIMARY KEY,
    state INTEGER NOT NULL, -- 0 pending, 1 running, 2 succeeded, 3 failed
    attempts INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    losses INTEGER NOT NULL,
    member INTEGER,
    exit_code INTEGER,
    duration_us INTEGER,
    cause TEXT,
    stdout_cut INTEGER NOT NULL, -- bytes left out of the middle
    stderr_cut INTEGER NOT NULL,
    stdout BLOB NOT NULL,
    stderr BLOB NOT NULL
);
