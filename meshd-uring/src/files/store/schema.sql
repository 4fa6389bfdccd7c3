-- Version 1. A hash is 32 bytes of BLAKE3.

CREATE TABLE holds (
    owner TEXT NOT NULL,
    purpose TEXT NOT NULL, -- JSON
    manifest BLOB NOT NULL, -- its hash
    made INTEGER NOT NULL, -- seconds since 1970
    is_whole INTEGER NOT NULL, -- its transfer has ended
    PRIMARY KEY (owner, purpose)
);
CREATE INDEX holds_by_manifest ON holds (manifest);

-- Those that some hold names.
CREATE TABLE manifests (hash BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, bytes BLOB NOT NULL);

-- Those of them whose contents are known to be here.
CREATE TABLE complete (manifest BLOB PRIMARY KEY) WITHOUT ROWID;

-- How many manifests name each content, whether it has arrived or not.
CREATE TABLE uses (hash BLOB PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;

-- Contents of up to 64 KiB. Each larger one is a file in `large`, named by its hash.
CREATE TABLE small (hash BLOB NOT NULL UNIQUE, bytes BLOB NOT NULL);
