// A call's arithmetic. A module for one type and op has it compiled in. The general module, which
// serves until that one is loaded, looks at the call's type and op for every word, and is slower.

// Calls `with` on a value of the type that has this number in the host's `DataType`.
template <class With> DEVICE auto with_element(u32 element, With with) {
  switch (element) {
#define ELEMENT_CASE(number, Type) case number: return with(Type());
    MSCCL_ELEMENTS(ELEMENT_CASE)
    default: __builtin_unreachable();
  }
}

// Elements of a narrower word lie in the low bits. For a scaled or divided sum, `b` is the scalar.
DEVICE_CALLED u64 apply_to_any(u32 element, u32 op, u64 a, u64 b) {
  return with_element(element, [=](auto type) {
    typedef decltype(type) Type;
    u64 result = 0;
#pragma unroll 1
    for (u32 shift = 0; shift < 64; shift += 8 * sizeof(typename Type::Bits)) {
      const typename Type::Bits x = a >> shift, y = op == ScaledSum ? b : b >> shift;
      result |= u64(op == Sum          ? Type::add(x, y)
                    : op == Max        ? Type::most(x, y)
                    : op == Min        ? Type::least(x, y)
                    : op == DividedSum ? Type::divide(x, u32(b))
                                       : Type::multiply(x, y))
                << shift;
    }
    return result;
  });
}

struct Arithmetic {
  // The factor of a scaled sum, or the divisor of a divided one.
  u64 scalar;
  // Only the general module reads these.
  u32 element, combine;

  DEVICE bool is(Combine op) const { return (GENERAL ? combine : COMBINE) == op; }

  // Calls `with` on an unsigned value of an element's width.
  template <class With> DEVICE auto with_bits(With with) const {
    if constexpr (GENERAL) return with_element(element, [&](auto type) { return with(typename decltype(type)::Bits()); });
    else return with(Bits());
  }

  template <class Word> DEVICE Word reduce(Word a, Word b) const {
    if constexpr (!GENERAL) return combine_words(a, b);
    else if constexpr (SAME<Word, Line>) return {reduce(a.low, b.low), reduce(a.high, b.high)};
    else return apply_to_any(element, combine < ScaledSum ? combine : Sum, a, b);
  }

  // What a source contributes.
  template <class Word> DEVICE Word contribution(Word word, u8 operand_flags) const {
    if (!is(ScaledSum) || !(operand_flags & OPERAND_FRESH)) return word;
    return with_scalar(word, [&](Bits x, Bits) { return Element::multiply(x, Bits(scalar)); });
  }

  // What a move writes.
  template <class Word> DEVICE Word finished(Word word, u8 move_flags) const {
    if (!is(DividedSum) || !(move_flags & MOVE_COMPLETES)) return word;
    return with_scalar(word, [&](Bits x, Bits) { return Element::divide(x, u32(scalar)); });
  }

  template <class Word, class Op> DEVICE Word with_scalar(Word word, Op compiled) const {
    if constexpr (!GENERAL) return zip(word, word, compiled);
    else if constexpr (SAME<Word, Line>) return {with_scalar(word.low, compiled), with_scalar(word.high, compiled)};
    else return apply_to_any(element, combine, word, scalar);
  }
};
