// The element types and the reduction ops on them. They give the same bits as the CPU back end
// (kernels/src/arithmetic.rs), so that tests can compare the two exactly.
//
// Every op is commutative to the bit, because the schedule compiler may swap a reduction's operands. To that end, a NaN
// result is always the one with all bits but the sign set, min and max ignore a NaN, and -0 is less than +0.

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}
template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a < b ? b : a; }

template <class Word> DEVICE Word choose(bool first, Word a, Word b) { return first ? a : b; }
// Word by word, which compiles to selects and not to a branch.
DEVICE Line choose(bool first, Line a, Line b) { return {first ? a.low : b.low, first ? a.high : b.high}; }

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Integers are added and multiplied as unsigned, so that overflow wraps. `Value` is the signed or unsigned type in
// which they are compared and divided.
template <class Unsigned, class Value> struct Integer {
  typedef Unsigned Bits;
  static constexpr bool NARROW = false;
  static DEVICE Bits add(Bits a, Bits b) { return a + b; }
  static DEVICE Bits add_saturating(Bits a, Bits b) { return add(a, b); }
  static DEVICE Bits multiply(Bits a, Bits b) { return a * b; }
  static DEVICE Bits least(Bits a, Bits b) { return lesser<Value>(a, b); }
  static DEVICE Bits most(Bits a, Bits b) { return greater<Value>(a, b); }
  static DEVICE Bits divide(Bits a, u32 divisor) { return Value(a) / decltype(Value() + 0)(divisor); }
};

// A *narrow* format, one of fewer than 32 bits, computes in f32. That has so many more bits that rounding to f32 and
// then to the format gives the same result as rounding once.
template <class Format> struct Float : Format {
  typedef typename Format::Bits Bits;
  static constexpr bool NARROW = sizeof(Bits) < sizeof(float);
  static DEVICE Bits add(Bits a, Bits b) { return Format::encode(Format::decode(a) + Format::decode(b)); }
  static DEVICE Bits multiply(Bits a, Bits b) { return Format::encode(Format::decode(a) * Format::decode(b)); }
  static DEVICE Bits least(Bits a, Bits b) { return extreme<true>(a, b); }
  static DEVICE Bits most(Bits a, Bits b) { return extreme<false>(a, b); }
  static DEVICE Bits divide(Bits a, u32) { return a; }

  // Where the sum of two finite numbers would be infinite, this gives the largest finite one, whose
  // bits are those of infinity less one.
  static DEVICE Bits add_saturating(Bits a, Bits b) {
    const Bits sum = add(a, b);
    return sum - (!is_finite(sum) & is_finite(a) & is_finite(b));
  }

  static DEVICE bool is_finite(Bits bits) {
    const auto x = Format::decode(bits);
    return x - x == 0;
  }

  template <bool LEAST> static DEVICE Bits extreme(Bits a, Bits b) {
    const auto x = Format::decode(a), y = Format::decode(b);
    if (x != x) return y != y ? Format::encode(y) : b;
    if (x == y) return LEAST ? a | b : a & b;
    return (LEAST ? y < x : y > x) ? b : a;
  }
};

struct Binary64 {
  typedef u64 Bits;
  static DEVICE double decode(u64 bits) { return bit_cast<double>(bits); }
  static DEVICE u64 encode(double value) { return value != value ? ~0ull >> 1 : bit_cast<u64>(value); }
};

struct Binary32 {
  typedef u32 Bits;
  static DEVICE float decode(u32 bits) { return bit_cast<float>(bits); }
  static DEVICE u32 encode(float value) { return value != value ? ~0u >> 1 : bit_cast<u32>(value); }
};

struct Binary16 {
  typedef u16 Bits;
  static DEVICE float decode(u16 bits) { return half_to_float(bits); }
  static DEVICE u16 encode(float value) { return value != value ? 0x7fff : float_to_half(value); }
};

struct Brain16 {
  typedef u16 Bits;
  static DEVICE float decode(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static DEVICE u16 encode(float value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Rounds to nearest even, and saturates as NCCL and RCCL do. Against the OCP formats, FNUZ has a bias
// greater by one, no infinity, and its one NaN in the place of negative zero.
template <u32 MANTISSA, bool FNUZ> struct Binary8 {
  typedef u8 Bits;
  static constexpr u32 BIAS = (1 << (6 - MANTISSA)) - 1 + FNUZ;
  static constexpr u32 LARGEST = FNUZ ? 0x7f : MANTISSA == 3 ? 0x7e : 0x7b;
  static constexpr u32 DROPPED = 23 - MANTISSA;

  static DEVICE float power_of_two(i32 exponent) { return bit_cast<float>(u32(127 + exponent) << 23); }

  static DEVICE float decode(u8 bits) {
    const u32 magnitude = bits & 0x7f, sign = u32(bits & 0x80) << 24;
    if (FNUZ ? bits == 0x80 : magnitude > LARGEST) {
      return bit_cast<float>(MANTISSA == 2 && magnitude == 0x7c ? sign | 0x7f800000 : 0x7fffffff);
    }
    const u32 normal = (magnitude << DROPPED) + ((127 - BIAS) << 23);
    const u32 subnormal = bit_cast<u32>(float(magnitude) * power_of_two(1 - BIAS - MANTISSA));
    return bit_cast<float>(sign | (magnitude >> MANTISSA ? normal : subnormal));
  }

  static DEVICE u8 encode(float value) {
    if (value != value) return FNUZ ? 0x80 : 0x7f;
    const u32 bits = bit_cast<u32>(value) & 0x7fffffff, sign = bit_cast<u32>(value) >> 24 & 0x80;
    const u32 rounded = (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    // Adding a number whose last place is one subnormal step makes the adder do the rounding.
    const float ruler = power_of_two(24 - BIAS - MANTISSA);
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(bits) + ruler) - bit_cast<u32>(ruler);
    const u32 normal = lesser(rounded - ((127 - BIAS) << MANTISSA), LARGEST);
    const u32 magnitude = bits < (128 - BIAS) << 23 ? subnormal : normal;
    return FNUZ && magnitude == 0 ? 0 : sign | magnitude;
  }
};

typedef Integer<u8, i8> I8;
typedef Integer<u8, u8> U8;
typedef Integer<u32, i32> I32;
typedef Integer<u32, u32> U32;
typedef Integer<u64, i64> I64;
typedef Integer<u64, u64> U64;
typedef Float<Binary16> F16;
typedef Float<Binary32> F32;
typedef Float<Binary64> F64;
typedef Float<Brain16> Bf16;
typedef Float<Binary8<3, false>> F8E4M3Ocp;
typedef Float<Binary8<2, false>> F8E5M2Ocp;
typedef Float<Binary8<3, true>> F8E4M3Fnuz;
typedef Float<Binary8<2, true>> F8E5M2Fnuz;

// The last three serve ncclAvg and PreMulSum. ScaledSum multiplies each input by a scalar, DividedSum divides the
// complete sum, and SaturatedSum is a ScaledSum that stops at the largest finite value.
enum Reduction { Sum, Prod, Max, Min, ScaledSum, DividedSum, SaturatedSum };
constexpr Reduction REDUCTION = MSCCL_REDUCTION;
constexpr bool ADDS = REDUCTION == Sum || REDUCTION >= ScaledSum;
typedef MSCCL_ELEMENT Element;
typedef Element::Bits Bits;
constexpr bool OCP_FP8 = SAME<Element, F8E4M3Ocp> || SAME<Element, F8E5M2Ocp>;

// Applies `op` to each pair of elements in two words of any width.
template <class Word, class Op> DEVICE Word zip(Word a, Word b, Op op) {
  if constexpr (sizeof(Word) == sizeof(Bits)) {
    return op(a, b);
  } else if constexpr (sizeof(Word) == 16) {
    return {zip(a.low, b.low, op), zip(a.high, b.high, op)};
  } else if constexpr (sizeof(Word) == 8) {
    return zip(u32(a), u32(b), op) | u64(zip(u32(a >> 32), u32(b >> 32), op)) << 32;
  } else {
    // Unrolled, portable fp8 arithmetic takes a minute to compile.
    constexpr u32 UNROLLED = Element::NARROW && sizeof(Bits) == 1 ? 1 : 4;
    Word result = 0;
#pragma unroll UNROLLED
    for (u32 shift = 0; shift < 8 * sizeof(Word); shift += 8 * sizeof(Bits)) {
      result |= Word(op(Bits(a >> shift), Bits(b >> shift))) << shift;
    }
    return result;
  }
}

#if __CUDA_ARCH__ >= 900
// Hopper's own adders give the same bits as the portable code, several elements at a time.
constexpr bool PACKED_ADD = SAME<Element, F32> || SAME<Element, F16> || SAME<Element, Bf16> || OCP_FP8;

#define ADD_FP8_PAIR(format)                                                  \
  asm("{ .reg .b32 x, y; cvt.rn.f16x2." format " x, %1; cvt.rn.f16x2." format \
      " y, %2;"                                                               \
      "add.rn.f16x2 x, x, y; cvt.rn.satfinite." format ".f16x2 %0, x; }"      \
      : "=h"(sum)                                                             \
      : "h"(a), "h"(b))

DEVICE u16 add_fp8_pair(u16 a, u16 b) {
  u16 sum;
  if constexpr (SAME<Element, F8E4M3Ocp>) ADD_FP8_PAIR("e4m3x2");
  else ADD_FP8_PAIR("e5m2x2");
  return sum;
}

DEVICE u32 add_packed(u32 a, u32 b) {
  u32 sum;
  if constexpr (SAME<Element, F32>) sum = bit_cast<u32>(bit_cast<float>(a) + bit_cast<float>(b));
  else if constexpr (SAME<Element, F16>) asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  else if constexpr (SAME<Element, Bf16>) asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  else sum = add_fp8_pair(a, b) | u32(add_fp8_pair(a >> 16, b >> 16)) << 16;
  return sum;
}
#else
constexpr bool PACKED_ADD = false;
DEVICE u32 add_packed(u32, u32);
#endif

template <class Word> DEVICE Word combine_words(Word a, Word b) {
  if constexpr (REDUCTION == SaturatedSum) {
    return zip(a, b, [](Bits x, Bits y) { return Element::add_saturating(x, y); });
  } else if constexpr (ADDS && PACKED_ADD && sizeof(Word) == 16) {
    return {combine_words(a.low, b.low), combine_words(a.high, b.high)};
  } else if constexpr (ADDS && PACKED_ADD && sizeof(Word) == 8) {
    return add_packed(a, b) | u64(add_packed(a >> 32, b >> 32)) << 32;
  } else if constexpr (ADDS && PACKED_ADD && sizeof(Word) == 4) {
    return add_packed(a, b);
  } else {
    return zip(a, b, [](Bits x, Bits y) {
      return ADDS                ? Element::add(x, y)
             : REDUCTION == Prod ? Element::multiply(x, y)
             : REDUCTION == Max  ? Element::most(x, y)
                                 : Element::least(x, y);
    });
  }
}
