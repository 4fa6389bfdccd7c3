// The functions of mesh.h's exact mathematics. They use only integers and + - * /, which every
// backend rounds alike. Processors differ in the NaN that those make, so each returns the same one.
//
// Each brings its argument into a short range, and sums a Taylor series there.

#if MESH_CPU
MESH_FN uint64_t mesh_bits_of(double value) {
    return (union { double value; uint64_t bits; }){.value = value}.bits;
}

MESH_FN double mesh_double_of(uint64_t bits) {
    return (union { double value; uint64_t bits; }){.bits = bits}.value;
}

MESH_FN uint64_t mesh_product_high(uint64_t a, uint64_t b) {
    return (uint64_t)((unsigned __int128)a * b >> 64);
}
#else
MESH_FN uint64_t mesh_bits_of(double value) { return (uint64_t)__double_as_longlong(value); }
MESH_FN double mesh_double_of(uint64_t bits) { return __longlong_as_double((long long)bits); }
MESH_FN uint64_t mesh_product_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }
#endif

#define MESH_NAN mesh_double_of(0x7ff8000000000000)
#define MESH_INFINITY mesh_double_of(0x7ff0000000000000)
#define MESH_FRACTION_BITS 0xfffffffffffff
// The first has 32 bits, so its product with an exponent is exact.
#define MESH_LN2_HIGH mesh_double_of(0x3fe62e42fee00000)
#define MESH_LN2_LOW mesh_double_of(0x3dea39ef35793c76)

// A number with twice a double's precision.
typedef struct {
    double high, low;
} mesh_pair;

// Exact, if `large` is zero or not the smaller.
MESH_FN mesh_pair mesh_pair_of_sum(double large, double small) {
    mesh_pair sum = {large + small, (large - (large + small)) + small};
    return sum;
}

// Halves of 26 bits, whose products are exact.
MESH_FN mesh_pair mesh_halves(double value) {
    double scaled = value * 134217729.0, high = scaled - (scaled - value);
    mesh_pair halves = {high, value - high};
    return halves;
}

MESH_FN mesh_pair mesh_pair_of_product(double a, double b) {
    mesh_pair x = mesh_halves(a), y = mesh_halves(b);
    mesh_pair product = {a * b, x.high * y.high - a * b + x.high * y.low + x.low * y.high + x.low * y.low};
    return product;
}

MESH_FN double mesh_power_of_two(int32_t exponent) {
    return mesh_double_of((uint64_t)(exponent + 1023) << 52);
}

// Gives p, where exp(x) = 2^k (1 + p).
MESH_FN mesh_pair mesh_reduced_exp(double x, int32_t *k) {
    *k = (int32_t)(x * 1.4426950408889634 + (x < 0 ? -0.5 : 0.5));
    mesh_pair reduced = mesh_pair_of_sum(x - *k * MESH_LN2_HIGH, -*k * MESH_LN2_LOW);
    double r = reduced.high, series = 1.0 / 87178291200;
    series = 1.0 / 39916800 + r * (1.0 / 479001600 + r * (1.0 / 6227020800 + r * series));
    series = 1.0 / 40320 + r * (1.0 / 362880 + r * (1.0 / 3628800 + r * series));
    series = 1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040 + r * series));
    series = 1.0 / 2 + r * (1.0 / 6 + r * (1.0 / 24 + r * series));
    mesh_pair p = {r, reduced.low + r * (reduced.low + r * series)};
    return p;
}

MESH_FN double mesh_exp(double x) {
    if (!(x > -746 && x < 710)) return x < 0 ? 0 : x > 0 ? MESH_INFINITY : MESH_NAN;
    int32_t k;
    mesh_pair p = mesh_reduced_exp(x, &k), sum = mesh_pair_of_sum(1, p.high);
    // In two steps, since 2^k itself may be out of range.
    return (sum.high + (sum.low + p.low)) * mesh_power_of_two(k / 2) * mesh_power_of_two(k - k / 2);
}

MESH_FN double mesh_tanh(double x) {
    double size = x < 0 ? -x : x;
    if (size < 1e-9) return x;
    if (!(size < 20)) return x < 0 ? -1 : x > 0 ? 1 : MESH_NAN;
    // It is t / (t + 2), where t = exp(2 size) - 1. The quotient's error is then worked out, and added.
    int32_t k;
    mesh_pair p = mesh_reduced_exp(2 * size, &k);
    double scale = mesh_power_of_two(k);
    mesh_pair t = mesh_pair_of_sum(scale - 1, scale * p.high);
    t = mesh_pair_of_sum(t.high, t.low + scale * p.low);
    mesh_pair below = t.high < 2 ? mesh_pair_of_sum(2, t.high) : mesh_pair_of_sum(t.high, 2);
    double quotient = t.high / below.high;
    mesh_pair back = mesh_pair_of_product(quotient, below.high);
    quotient += (t.high - back.high - back.low + t.low - quotient * (below.low + t.low)) / below.high;
    return x < 0 ? -quotient : quotient;
}

MESH_FN double mesh_log(double x) {
    if (!(x > 0 && x < MESH_INFINITY)) return x == 0 ? -MESH_INFINITY : x > 0 ? x : MESH_NAN;
    int32_t lift = x < 1e-300 ? 64 : 0;
    uint64_t bits = mesh_bits_of(x * mesh_power_of_two(lift));
    int32_t k = (int32_t)(bits >> 52) - 1023 - lift;
    double mantissa = mesh_double_of((bits & MESH_FRACTION_BITS) | mesh_bits_of(1));
    if (mantissa > 1.4142135623730951) mantissa *= 0.5, k++;

    // log(1 + f) = 2 atanh(s) = f - s (f - series), in which f is exact and the rest is small.
    double f = mantissa - 1, s = f / (2 + f), z = s * s;
    double series = 2.0 / 15 + z * (2.0 / 17 + z * (2.0 / 19 + z * (2.0 / 21 + z * (2.0 / 23))));
    series = 2.0 / 9 + z * (2.0 / 11 + z * (2.0 / 13 + z * series));
    series = z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * series)));
    mesh_pair sum = mesh_pair_of_sum(k * MESH_LN2_HIGH, f);
    return sum.high + (sum.low + k * MESH_LN2_LOW - s * (f - series));
}

// 64 bits of 2 / pi, from bit `at` on. The point is before bit 64.
MESH_FN uint64_t mesh_two_over_pi(uint32_t at) {
    static const uint64_t words[20] = {
        0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
        0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
        0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
        0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
        0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
    return words[at / 64] << at % 64 | words[at / 64 + 1] >> 1 >> (63 - at % 64);
}

// What is left of an angle beside the nearest count of quarter turns, which it adds to *quarters.
// The product with 2 / pi is made in integers, from just the bits that whole turns do not swallow.
MESH_FN mesh_pair mesh_reduced_angle(double angle, uint32_t *quarters) {
    uint64_t bits = mesh_bits_of(angle), mantissa = (bits & MESH_FRACTION_BITS) | (uint64_t)1 << 52;
    uint32_t at = (uint32_t)(bits >> 52) - 1075 + 62;
    uint64_t middle = mesh_two_over_pi(at + 64);
    uint64_t low = mantissa * middle + mesh_product_high(mantissa, mesh_two_over_pi(at + 128));
    uint64_t high =
        mantissa * mesh_two_over_pi(at) + mesh_product_high(mantissa, middle) + (low < mantissa * middle);
    *quarters += (uint32_t)((high + ((uint64_t)1 << 61)) >> 62);

    // The 126 bits behind the point, as three doubles.
    double first = (double)((int64_t)(high << 2) >> 22) * mesh_power_of_two(-42);
    double second = (double)(int64_t)(high << 44 >> 22 | low >> 42) * mesh_power_of_two(-84);
    double third = (double)(int64_t)(low << 22 >> 22) * mesh_power_of_two(-126);
    mesh_pair part = mesh_pair_of_sum(first, second);
    part = mesh_pair_of_sum(part.high, part.low + third);
    const mesh_pair quarter = {1.5707963267948966, 6.123233995736766e-17};
    mesh_pair rest = mesh_pair_of_product(part.high, quarter.high);
    return mesh_pair_of_sum(rest.high, rest.low + part.high * quarter.low + part.low * quarter.high);
}

// The sine of a finite angle of 0 or more, plus so many quarter turns.
MESH_FN double mesh_turned_sine(double angle, uint32_t quarters) {
    mesh_pair rest = {angle, 0};
    if (angle > 0.785) rest = mesh_reduced_angle(angle, &quarters);
    double r = rest.high, z = r * r, value;
    if (quarters % 2 == 0) {
        double series = 1.0 / 6227020800 - z * (1.0 / 1307674368000 - z * (1.0 / 355687428096000));
        series = 1.0 / 120 - z * (1.0 / 5040 - z * (1.0 / 362880 - z * (1.0 / 39916800 - z * series)));
        value = r + (rest.low - z * (0.5 * rest.low + r * (1.0 / 6 - z * series)));
    } else {
        double series = 1.0 / 479001600 - z * (1.0 / 87178291200 - z * (1.0 / 20922789888000));
        series = 1.0 / 24 - z * (1.0 / 720 - z * (1.0 / 40320 - z * (1.0 / 3628800 - z * series)));
        mesh_pair sum = mesh_pair_of_sum(1, -0.5 * z);
        value = sum.high + (sum.low + z * z * series - r * rest.low);
    }
    return quarters % 4 < 2 ? value : -value;
}

MESH_FN double mesh_sin(double x) {
    double size = x < 0 ? -x : x;
    if (!(size < MESH_INFINITY)) return MESH_NAN;
    return size < 1e-9 ? x : mesh_turned_sine(size, x < 0 ? 2 : 0);
}

MESH_FN double mesh_cos(double x) {
    double size = x < 0 ? -x : x;
    return size < MESH_INFINITY ? mesh_turned_sine(size, 1) : MESH_NAN;
}
