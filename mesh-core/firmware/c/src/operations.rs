//! The pieces of [`Operation::code`](mesh_core::Operation::code), as constants for the header.

/// An operation: waits for everyone.
pub const MESH_CORE_BARRIER: u32 = 1;
/// An operation: joins the parts in member order. Their lengths may differ.
pub const MESH_CORE_ALL_GATHER: u32 = 2;
/// An operation, with a reduction and a type: `MESH_CORE_ALL_REDUCE | MESH_CORE_SUM | MESH_CORE_F32`.
pub const MESH_CORE_ALL_REDUCE: u32 = 3;
/// An operation, with the member whose part everyone gets: `MESH_CORE_BROADCAST | root << 8`.
pub const MESH_CORE_BROADCAST: u32 = 4;

/// A reduction. Integers wrap.
pub const MESH_CORE_SUM: u32 = 0 << 8;
/// A reduction: the least, or NaN if any is.
pub const MESH_CORE_MIN: u32 = 1 << 8;
/// A reduction: the greatest, or NaN if any is.
pub const MESH_CORE_MAX: u32 = 2 << 8;

/// A type: int32_t. Like the others, it is little-endian.
pub const MESH_CORE_I32: u32 = 0 << 16;
/// A type: int64_t.
pub const MESH_CORE_I64: u32 = 1 << 16;
/// A type: float.
pub const MESH_CORE_F32: u32 = 2 << 16;
/// A type: double.
pub const MESH_CORE_F64: u32 = 3 << 16;
/// A type: IEEE 754 binary16.
pub const MESH_CORE_F16: u32 = 4 << 16;
/// A type: bfloat16.
pub const MESH_CORE_BF16: u32 = 5 << 16;
