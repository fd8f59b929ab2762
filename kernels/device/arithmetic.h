// Applies a call's reduction op to the words that a move has loaded. It is the counterpart of NCCL's `Func` classes.
//
// Kernels are compiled at run time, and a module for one type and op has its arithmetic compiled in. Compiling takes a
// while, so calls run on the *general* module (GENERAL) until theirs is ready. That one branches on the call's type and
// op for every word, and is slower.

// The general module's arithmetic, on all elements of a word. A word of fewer than 64 bits lies in the low bits. For a
// scaled or divided sum, `b` is the scalar.
DEVICE_CALLED u64 apply_to_any(u32 element, u32 op, u64 a, u64 b) {
  return with_element(element, [=](auto type) {
    typedef decltype(type) Type;
    u64 result = 0;
#pragma unroll 1
    for (u32 shift = 0; shift < 64; shift += 8 * sizeof(typename Type::Bits)) {
      const typename Type::Bits x = a >> shift, y = op == ScaledSum ? b : b >> shift;
      result |= u64(op == Sum            ? Type::add(x, y)
                    : op == SaturatedSum ? Type::add_saturating(x, y)
                    : op == Max          ? Type::most(x, y)
                    : op == Min          ? Type::least(x, y)
                    : op == DividedSum   ? Type::divide(x, u32(b))
                                         : Type::multiply(x, y))
                << shift;
    }
    return result;
  });
}

// A move's running result. It is in `wide`, as f32, if `Arithmetic::widens` says so, and otherwise in `word`.
template <class Word> struct Total {
  static constexpr u32 QUARTERS = (sizeof(Word) + 3) / 4;
  Word word;
  Floats wide[QUARTERS];
};

// The `k`th 32 bits of a word.
template <class Word> DEVICE u32 quarter(Word word, u32 k) {
  if constexpr (SAME<Word, Line>) return quarter(k < 2 ? word.low : word.high, k % 2);
  else return u64(word) >> 32 * k;
}

// bf16 has the range of f32, so an average's total would overflow f32 before it is divided. Its terms
// are therefore multiplied by this. That loses no bit: bf16's least value becomes f32's least subnormal.
constexpr float HEADROOM = 1.0f / 65536;

struct Arithmetic {
  // The factor of a scaled sum, or the divisor of a divided one.
  u64 scalar;
  // Only the general module reads these.
  u32 element, reduction;

  DEVICE bool is(Reduction op) const { return (GENERAL ? reduction : REDUCTION) == op; }
  DEVICE bool scales() const { return is(ScaledSum) || is(SaturatedSum); }
  DEVICE bool averages() const { return is(DividedSum) || is(SaturatedSum); }

  // Calls `with` on an unsigned value of an element's width.
  template <class With> DEVICE auto with_bits(With with) const {
    if constexpr (GENERAL)
      return with_element(element, [&](auto type) { return with(typename decltype(type)::Bits()); });
    else return with(Bits());
  }

  template <class Word> DEVICE Word reduce(Word a, Word b) const {
    if constexpr (!GENERAL) return combine_words(a, b);
    else if constexpr (SAME<Word, Line>) return {reduce(a.low, b.low), reduce(a.high, b.high)};
    else return apply_to_any(element, is(ScaledSum) || is(DividedSum) ? Sum : reduction, a, b);
  }

  // A source's word, multiplied by the scalar if the op scales its inputs and no earlier step has scaled this one.
  template <class Word> DEVICE Word contribution(Word word, u8 operand_flags) const {
    if (!scales() || !(operand_flags & OPERAND_FRESH)) return word;
    return with_scalar(word, [&](Bits x, Bits) { return Element::multiply(x, Bits(scalar)); });
  }

  // Whether a move of up to SOURCES sources sums in f32. One plain addition rounds once anyway.
  template <u32 SOURCES> DEVICE bool widens() const {
    if constexpr (SOURCES == 1) return false;
    else if constexpr (!GENERAL) return ADDS && Element::NARROW && (SOURCES > 2 || REDUCTION == DividedSum);
    else
      return (reduction == Sum || reduction >= ScaledSum) &&
             with_element(element, [](auto type) { return decltype(type)::NARROW; });
  }

  // Reduces a source into `total`. A source that is not `present` is masked out, which needs no branch.
  template <u32 SOURCES, class Word>
  DEVICE void take(Total<Word>& total, Word source, u8 operand_flags, bool first, bool present) const {
    const Word term = contribution(source, operand_flags);
    if (!widens<SOURCES>()) {
      total.word = choose(present, first ? term : reduce(total.word, term), total.word);
      return;
    }
    // A partial average has been divided already, so that it cannot overflow its type.
    const float weight = !averages() ? 1.0f : operand_flags & OPERAND_SUMMED ? divisor() : HEADROOM;
#pragma unroll
    for (u32 k = 0; k < Total<Word>::QUARTERS; k++) {
      const Floats terms = widen(element, quarter(term, k));
#pragma unroll
      for (u32 lane = 0; lane < 4; lane++) {
        float& sum = total.wide[k].at[lane];
        const float weighted = terms.at[lane] * weight;
        sum = first ? weighted : present ? sum + weighted : sum;
      }
    }
  }

  // What a widened average's total is divided by.
  DEVICE float divisor() const { return is(DividedSum) ? float(u32(scalar)) * HEADROOM : HEADROOM; }

  // Partial averages that were rounded up can carry a finite total past the type's largest value, so
  // the result is held there. fp8 saturates when it is narrowed.
  DEVICE float average(float total) const {
    const float quotient = total / divisor();
    if constexpr (!GENERAL && sizeof(Bits) == 1) return quotient;
    constexpr u32 SIGN = 1u << 31, INFINITE = 0x7f800000;
    const u32 largest = (GENERAL ? element == ELEMENT_F16 : SAME<Element, F16>) ? 0x477fe000 : 0x7f7f0000;
    const u32 bits = bit_cast<u32>(quotient), bound = (bit_cast<u32>(total) & INFINITE) == INFINITE ? ~SIGN : largest;
    return bit_cast<float>((bits & SIGN) | lesser(bits & ~SIGN, bound));
  }

  // Turns a total into the word that the move stores: it divides an average, and rounds f32 to the element type.
  template <u32 SOURCES, class Word> DEVICE Word finished(const Total<Word>& total, u8 move_flags) const {
    if (!widens<SOURCES>()) {
      if (SOURCES == 1 || !is(DividedSum) || !(move_flags & MOVE_COMPLETES)) return total.word;
      return with_scalar(total.word, [&](Bits x, Bits) { return Element::divide(x, u32(scalar)); });
    }
    u64 quarters[4] = {};
#pragma unroll
    for (u32 k = 0; k < Total<Word>::QUARTERS; k++) {
      Floats sums = total.wide[k];
#pragma unroll
      for (u32 lane = 0; lane < 4; lane++) {
        if (averages()) sums.at[lane] = average(sums.at[lane]);
      }
      quarters[k] = narrow(element, sums);
    }
    const Line line = {quarters[0] | quarters[1] << 32, quarters[2] | quarters[3] << 32};
    if constexpr (SAME<Word, Line>) return line;
    else return line.low;
  }

  // Reduces the first `count` of `sources` into the line that the move stores.
  template <class Flags>
  DEVICE Line combined(const Line (&sources)[BATCH_SOURCES], u32 count, Flags flags, u8 move_flags) const {
    // A copy keeps its bits, even those of a NaN.
    if (count < 2) return contribution(sources[0], flags(0));
    Total<Line> total = {};
#pragma unroll
    for (u32 k = 0; k < BATCH_SOURCES; k++)
      take<BATCH_SOURCES>(total, sources[k], flags(k), k == 0, k < 2 || k < count);
    return finished<BATCH_SOURCES>(total, move_flags);
  }

  template <class Word, class Op> DEVICE Word with_scalar(Word word, Op compiled) const {
    if constexpr (!GENERAL) return zip(word, word, compiled);
    else if constexpr (SAME<Word, Line>) return {with_scalar(word.low, compiled), with_scalar(word.high, compiled)};
    else return apply_to_any(element, scales() ? ScaledSum : DividedSum, word, scalar);
  }
};
