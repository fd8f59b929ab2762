// Converts packed f16, bf16 and fp8 elements to f32 and back. A step that adds many sources accumulates in f32, so that
// its result is rounded once and not after every addition.

// The elements of one 32-bit word: four of an fp8 type, or two of a 16-bit type.
struct Floats {
  float at[4];
};

template <class Type> DEVICE Floats widen_as(u32 word) {
  Floats floats = {};
  if constexpr (Type::NARROW) {
    typedef typename Type::Bits Narrow;
#pragma unroll
    for (u32 k = 0; k < 4 / sizeof(Narrow); k++) floats.at[k] = Type::decode(Narrow(word >> 8 * sizeof(Narrow) * k));
  }
  return floats;
}

template <class Type> DEVICE u32 narrow_as(Floats floats) {
  u32 word = 0;
  if constexpr (Type::NARROW) {
    typedef typename Type::Bits Narrow;
#pragma unroll
    for (u32 k = 0; k < 4 / sizeof(Narrow); k++) word |= u32(Type::encode(floats.at[k])) << 8 * sizeof(Narrow) * k;
  }
  return word;
}

// Calls `with` on a value of the type that has this number in the host's `DataType`.
template <class With> DEVICE auto with_element(u32 element, With with) {
  switch (element) {
#define ELEMENT_CASE(number, Type) \
  case number: return with(Type());
    MSCCL_ELEMENTS(ELEMENT_CASE)
    default: __builtin_unreachable();
  }
}

// These are not inlined. They serve the general module and fp8 without hardware conversions, which would take a minute
// to compile inline.
DEVICE_CALLED Floats widen_called(u32 element, u32 word) {
  if constexpr (!GENERAL) return widen_as<Element>(word);
  else return with_element(element, [=](auto type) { return widen_as<decltype(type)>(word); });
}
DEVICE_CALLED u32 narrow_called(u32 element, Floats floats) {
  if constexpr (!GENERAL) return narrow_as<Element>(floats);
  else return with_element(element, [=](auto type) { return narrow_as<decltype(type)>(floats); });
}

#if __CUDA_ARCH__ >= 900
// Hopper's own conversions give the same bits as the portable code, two elements at a time. It has none for FNUZ.
constexpr bool CONVERTS_BY_CALL = GENERAL || (sizeof(Bits) == 1 && !OCP_FP8);

DEVICE Floats widen(u32 element, u32 word) {
  if constexpr (CONVERTS_BY_CALL) return widen_called(element, word);
  else if constexpr (sizeof(Bits) != 1) return widen_as<Element>(word);
  else {
    u32 low, high;
#define WIDEN_FP8(format)                                               \
  asm("cvt.rn.f16x2." format " %0, %2; cvt.rn.f16x2." format " %1, %3;" \
      : "=&r"(low), "=r"(high)                                          \
      : "h"(u16(word)), "h"(u16(word >> 16)))
    if constexpr (SAME<Element, F8E4M3Ocp>) WIDEN_FP8("e4m3x2");
    else WIDEN_FP8("e5m2x2");
    return {half_to_float(low), half_to_float(low >> 16), half_to_float(high), half_to_float(high >> 16)};
  }
}

#define NARROW_PAIR(format, result, k) \
  asm("cvt.rn." format ".f32 %0, %1, %2;" : result : "f"(floats.at[k + 1]), "f"(floats.at[k]))
// For a type of 16 bits.
template <class Type> DEVICE u32 narrow_halves(Floats floats) {
  u32 word;
  if constexpr (SAME<Type, F16>) NARROW_PAIR("f16x2", "=r"(word), 0);
  else NARROW_PAIR("bf16x2", "=r"(word), 0);
  return word;
}

DEVICE u32 narrow(u32 element, Floats floats) {
  u32 word;
  u16 low, high;
  if constexpr (CONVERTS_BY_CALL) return narrow_called(element, floats);
  else if constexpr (sizeof(Bits) == 2) return narrow_halves<Element>(floats);
  else if constexpr (SAME<Element, F8E4M3Ocp>) {
    NARROW_PAIR("satfinite.e4m3x2", "=h"(low), 0);
    NARROW_PAIR("satfinite.e4m3x2", "=h"(high), 2);
    word = low | u32(high) << 16;
  } else {
    NARROW_PAIR("satfinite.e5m2x2", "=h"(low), 0);
    NARROW_PAIR("satfinite.e5m2x2", "=h"(high), 2);
    word = low | u32(high) << 16;
  }
  return word;
}
#else
template <class Type> DEVICE u32 narrow_halves(Floats floats) { return narrow_as<Type>(floats); }
DEVICE Floats widen(u32 element, u32 word) {
  if constexpr (sizeof(Bits) == 1) return widen_called(element, word);
  else return widen_as<Element>(word);
}
DEVICE u32 narrow(u32 element, Floats floats) {
  if constexpr (sizeof(Bits) == 1) return narrow_called(element, floats);
  else return narrow_as<Element>(floats);
}
#endif
