#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "framework/ir/program.h"

// Elements as fingerprints of the formulas that give them.
//
// A symbol is a number modulo the prime 2^61 - 1. An unknown, such as a saved weight or a sample's
// column, is a hash of its name. Sums and products are exact, so their order does not matter and
// zeros drop out. Any other function is a hash of its arguments. Two elements with one symbol are
// thus equal for all weights and samples, but for a chance of about 2^-61.
namespace cleave::grow {

using Symbol = uint64_t;

Symbol plus(Symbol a, Symbol b);
Symbol minus(Symbol a, Symbol b);
Symbol times(Symbol a, Symbol b);
// Of a known number.
Symbol exactly(double number);
Symbol unknown(std::string_view name);
// An unknown that depends on both, and on their order.
Symbol chain(Symbol a, uint64_t b);

// A value for a batch of one sample, whose lists all have kListLength entries.
struct Symbols {
  static constexpr int64_t kListLength = 2;

  Symbols() = default;
  // All zeros. The shape may have a batch axis and lists.
  explicit Symbols(const Shape& declared);

  // The distance between neighbours along an axis.
  [[nodiscard]] int64_t stride(int axis) const { return shape.elements(axis + 1); }
  // Of an element, along an axis.
  [[nodiscard]] int64_t place(int64_t at, int axis) const {
    return at / stride(axis) % shape[axis];
  }
  [[nodiscard]] int64_t size() const { return std::ssize(elements); }

  Shape shape;
  std::vector<Symbol> elements;
  Symbol list = 0;  // of a ragged value: the input whose lengths it has
};

// For each axis of a tensor, what each place along it adds to an offset into another. A place that
// the other lacks has kNowhere.
using Offsets = std::vector<Ints>;
inline constexpr int64_t kNowhere = -1;

// The offset of every element, in row-major order.
Ints spread(const Offsets& offsets);

}  // namespace cleave::grow
