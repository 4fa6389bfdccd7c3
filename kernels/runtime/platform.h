// Which backend this is, and the few names that differ between CUDA and C.

#ifdef __CUDACC_RTC__
// NVRTC has no standard headers.
typedef unsigned char uint8_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#endif

#ifdef __CUDACC__
#define MESH_CPU 0
#define MESH_FN static __device__ __forceinline__
#define MESH_KERNEL extern "C" __global__ __launch_bounds__(256) void
#define MESH_UNROLL _Pragma("unroll")
#define MESH_NO_UNROLL _Pragma("unroll 1")
#define MESH_BLOCK_THREADS blockDim.x
#define MESH_ASSERT(condition) static_assert(condition, #condition)
#include "ptx.h"
#else
#define MESH_CPU 1
#define MESH_FN static inline
#define MESH_UNROLL _Pragma("GCC unroll 16")
#define MESH_NO_UNROLL
#define MESH_BLOCK_THREADS 1
#define MESH_ASSERT(condition) _Static_assert(condition, #condition)
#endif

#ifdef MESH_WITH_FIELD
#define MESH_HAS_FIELD true
#else
#define MESH_HAS_FIELD false
#endif

#ifdef MESH_GUARDS
#define MESH_UNGUARDED __attribute__((no_sanitize_address))
#else
#define MESH_UNGUARDED
#endif

#ifdef __FAST_MATH__
#error "members must compute the same bits: build without -ffast-math"
#endif
