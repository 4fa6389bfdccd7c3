// Generated from mesh-core by `cargo xtask ptx`. Do not edit.

#ifndef MESH_ABI_H
#define MESH_ABI_H

// Offsets in a mailbox. mesh-core/src/mailbox.rs has the protocol.
#define MESH_HEADER_MAGIC 0x0
#define MESH_HEADER_VERSION 0x4
#define MESH_HEADER_MEMBER 0x8
#define MESH_HEADER_ROSTER_SIZE 0xc
#define MESH_HEADER_PART_OFFSET 0x10
#define MESH_HEADER_PART_CAPACITY 0x18
#define MESH_HEADER_RESULT_OFFSET 0x20
#define MESH_HEADER_RESULT_CAPACITY 0x28
#define MESH_HEADER_STATE_OFFSET 0x30
#define MESH_HEADER_STATE_LEN 0x38
#define MESH_REQUEST_SEQUENCE 0x40
#define MESH_REQUEST_OPERATION 0x44
#define MESH_REQUEST_LEN 0x48
#define MESH_REPLY_SEQUENCE 0x80
#define MESH_REPLY_KIND 0x84
#define MESH_REPLY_ROUND 0x88
#define MESH_REPLY_EPOCH 0x90
#define MESH_REPLY_PARTICIPANTS 0x98
#define MESH_REPLY_CULPRITS 0xa0
#define MESH_REPLY_LEN 0xa8
#define MESH_REPLY_START_NS 0xb0
#define MESH_REPLY_OPERATION 0xb8
#define MESH_REPLY_BEHIND 0xbc
#define MESH_DAEMON_ASLEEP 0xc0
#define MESH_STARTED 0xc4
#define MESH_PARTICIPANT_ASLEEP 0x100
#define MESH_LENGTHS 0x140

// Those for a state that is kept elsewhere until it is wanted.
#define MESH_STATE_WANTED 0xc8
#define MESH_ASKS_FOR_STATE 0xcc
#define MESH_STATE_LAGS 0x108

// Offsets in a port. mesh-core/src/port.rs has the protocol.
#define MESH_PROGRESS_WRITTEN 0x40
#define MESH_PROGRESS_SETTLED 0x44
#define MESH_PROGRESS_OFFERED 0x48
#define MESH_PROGRESS_OVERRUNS 0x50
#define MESH_PROGRESS_VOIDED 0x58
#define MESH_PORT_READ 0xc0
#define MESH_PORT_SLOTS 0x100

// How a request ended.
#define MESH_KIND_RESULT 0
#define MESH_KIND_ENTERED 1
#define MESH_KIND_HANDED_OVER 2
#define MESH_KIND_EVICTED 3
#define MESH_KIND_MISMATCH 4
#define MESH_KIND_ROOT_LOST 5
#define MESH_KIND_TOO_LARGE 6
#define MESH_KIND_REFUSED 7
#define MESH_KIND_INVALID 8
#define MESH_KIND_EMPTY 9

// What a request asks for.
#define MESH_ENTER 0
#define MESH_BARRIER 1
#define MESH_ALL_GATHER 2
#define MESH_ALL_REDUCE(reduction, type) (3 + (reduction) + (type))
#define MESH_BROADCAST(root) (4 + (root) * 0x100)
#define MESH_SUM 0x0
#define MESH_MIN 0x100
#define MESH_MAX 0x200
#define MESH_I32 0x0
#define MESH_I64 0x10000
#define MESH_F32 0x20000
#define MESH_F64 0x30000
#define MESH_F16 0x40000
#define MESH_BF16 0x50000

#endif
