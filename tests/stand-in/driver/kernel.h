// What translated PTX is compiled against. thread.c has the functions.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <tgmath.h>

// PTX's types.
typedef bool p1;
typedef uint8_t b8, u8;
typedef uint16_t b16, u16;
typedef uint32_t b32, u32;
typedef uint64_t b64, u64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

#define REINTERPRET(from, to, value) ((union { from given; to wanted; }){value}.wanted)
#define as_f32(bits) REINTERPRET(u32, f32, bits)
#define as_f64(bits) REINTERPRET(u64, f64, bits)
#define bits_of_f32(value) REINTERPRET(f32, u32, value)
#define bits_of_f64(value) REINTERPRET(f64, u64, value)

// A float that is out of an integer's range becomes its nearest end.
#define SATURATE(type, least, most)                                                                \
    static inline type saturate_##type(f64 value, type for_nan) {                                  \
        if (isnan(value)) return for_nan;                                                          \
        return value <= least ? least : value >= (f64)most ? most : (type)value;                   \
    }
SATURATE(u32, 0, UINT32_MAX)
SATURATE(u64, 0, UINT64_MAX)
SATURATE(s32, INT32_MIN, INT32_MAX)
SATURATE(s64, INT64_MIN, INT64_MAX)

static inline u64 low_bits(u8 count) { return count < 64 ? ((u64)1 << count) - 1 : ~(u64)0; }

static inline u64 extract_bits(u64 from, u8 first, u8 count) {
    return first < 64 ? from >> first & low_bits(count) : 0;
}

static inline u64 insert_bits(u64 field, u64 into, u8 first, u8 count) {
    return first < 64 ? (into & ~(low_bits(count) << first)) | (field & low_bits(count)) << first : into;
}

// What a CUDA thread knows of itself.
typedef struct {
    u32 thread, threads, block, blocks, sm;
    // Time, in which a read of host memory takes 1 and all else nothing.
    u32 now;
} thread;

// A thread issues its instructions in order, and stalls at one whose register is still being loaded.
#define AWAIT(name) if (name##_ready > self->now) self->now = name##_ready

typedef enum { PLAIN, READ_ONLY, RELAXED, ORDERED } ordering;

// These fault on memory that the access may not reach. A load says when its value will be there.
u32 before_load(thread *self, u64 address, u32 bytes, ordering order);
void before_store(thread *self, u64 address, u32 bytes, ordering order);
void *before_atomic(thread *self, u64 address, u32 bytes);

void fence(thread *self);
void block_barrier(thread *self);
u64 global_timer(thread *self);
u32 print(const char *format, const char *values);
_Noreturn void trap(thread *self);

enum { MOST_PARAMETERS = 8 };

typedef struct {
    const char *name;
    void (*run)(thread *self, char **parameters);
    size_t parameter_bytes[MOST_PARAMETERS + 1]; // ends with 0
} kernel;

// The one symbol that a translated file exports.
typedef struct {
    const kernel *kernels; // ends with no name
    char *globals, *globals_end;
} image;

#define GLOBAL __attribute__((section("globals"), used)) static
#define KERNELS(...)                                                                               \
    GLOBAL char at_least_one;                                                                      \
    extern char __start_globals[], __stop_globals[];                                               \
    static const kernel kernels[] = {__VA_ARGS__{0}};                                              \
    const image translated = {kernels, __start_globals, __stop_globals};
