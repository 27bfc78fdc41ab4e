#include "engine/grow/symbols.h"

#include <cmath>

#include "framework/base/hash.h"

namespace cleave::grow {
namespace {

constexpr int kBits = 61;
constexpr Symbol kPrime = (Symbol{1} << kBits) - 1;

}  // namespace

Symbol plus(Symbol a, Symbol b) { return a + b >= kPrime ? a + b - kPrime : a + b; }
Symbol minus(Symbol a, Symbol b) { return plus(a, kPrime - b); }

Symbol times(Symbol a, Symbol b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return plus(static_cast<Symbol>(product) & kPrime, static_cast<Symbol>(product >> kBits));
}

Symbol exactly(double number) {
  if (!std::isfinite(number)) return unknown(std::to_string(number));
  constexpr int kDigits = 53;
  int exponent = 0;
  const auto digits =
      static_cast<Symbol>(std::ldexp(std::frexp(std::abs(number), &exponent), kDigits));
  // 2^61 is 1, so a negative power of two is also a positive one.
  const int shift = (((exponent - kDigits) % kBits) + kBits) % kBits;
  const Symbol magnitude = times(digits, Symbol{1} << shift);
  return number < 0 ? minus(0, magnitude) : magnitude;
}

Symbol unknown(std::string_view name) { return hash_bytes(name) % kPrime; }

Symbol chain(Symbol a, uint64_t b) { return mix_bits(mix_bits(a + kGoldenRatio) ^ b) % kPrime; }

Symbols::Symbols(const Shape& declared) {
  for (const int64_t length : declared) {
    shape.push_back(length >= 0 ? length : length == kBatch ? 1 : kListLength);
  }
  elements.resize(shape.elements());
}

Ints spread(const Offsets& offsets) {
  Ints all{0};
  for (const Ints& along : offsets) {
    Ints longer;
    longer.reserve(all.size() * along.size());
    for (const int64_t start : all) {
      for (const int64_t step : along) {
        longer.push_back(start == kNowhere || step == kNowhere ? kNowhere : start + step);
      }
    }
    all = std::move(longer);
  }
  return all;
}

}  // namespace cleave::grow
