// Reads and writes one element of any real type. On x86-64 a long double holds each of them exactly.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace sim {

using Number = long double;

// Numbered as in torch/headeronly/core/ScalarType.h.
enum class Type : int8_t { Byte, Char, Short, Int, Long, Half, Float, Double, Bool = 11, BFloat16 = 15, Other = -1 };

// A float of 16 bits, with this many in its exponent.
template <int EXPONENT>
struct Narrow {
    static constexpr int FRACTION = 15 - EXPONENT, BIAS = (1 << (EXPONENT - 1)) - 1, TOP = (1 << EXPONENT) - 1;
    uint16_t bits;

    Narrow(Number value) {
        int exponent = std::max(std::ilogb(value), 1 - BIAS);
        Number scaled = std::nearbyint(std::ldexp(std::fabs(value), FRACTION - exponent));
        Number infinite = TOP << FRACTION, finite = Number(exponent + Number(BIAS) - 1) * (1 << FRACTION) + scaled;
        bits = std::isnan(value) ? infinite + (1 << (FRACTION - 1)) : std::isinf(value) ? infinite : std::fmin(finite, infinite);
        bits |= std::signbit(value) << 15;
    }

    operator Number() const {
        int exponent = bits >> FRACTION & TOP, fraction = bits & ((1 << FRACTION) - 1);
        Number size = exponent == TOP ? (fraction ? NAN : INFINITY)
                      : exponent      ? std::ldexp(Number(fraction + (1 << FRACTION)), exponent - BIAS - FRACTION)
                                      : std::ldexp(Number(fraction), 1 - BIAS - FRACTION);
        return bits >> 15 ? -size : size;
    }
};

// Calls `use` with the address as a pointer of the type's own kind. It does nothing for any other type.
template <typename Use>
void typed(Type type, const void* start, Use use) {
    switch (type) {
        case Type::Byte: return use((uint8_t*)start);
        case Type::Char: return use((int8_t*)start);
        case Type::Short: return use((int16_t*)start);
        case Type::Int: return use((int32_t*)start);
        case Type::Long: return use((int64_t*)start);
        case Type::Half: return use((Narrow<5>*)start);
        case Type::Float: return use((float*)start);
        case Type::Double: return use((double*)start);
        case Type::Bool: return use((bool*)start);
        case Type::BFloat16: return use((Narrow<8>*)start);
        default: return;
    }
}

inline size_t size_of(Type type) {
    size_t size = 0;
    typed(type, nullptr, [&](auto* elements) { size = sizeof *elements; });
    return size;
}

inline Number load(Type type, const void* start, size_t index) {
    Number value = 0;
    typed(type, start, [&](auto* elements) { value = elements[index]; });
    return value;
}

inline void store(Type type, void* start, size_t index, Number value) {
    typed(type, start, [&](auto* elements) { elements[index] = value; });
}

}  // namespace sim
