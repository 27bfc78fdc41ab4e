// Einstein's notation, as sums, transposes and products.
#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include "engine/build/nn_support.h"

namespace cleave::nn {
namespace {

// A value with a letter for each axis. The axes of an ellipsis get digits.
struct Lettered {
  [[nodiscard]] bool has(char letter) const { return letters.find(letter) != std::string::npos; }
  [[nodiscard]] int64_t length_of(char letter) const {
    return value.shape()[static_cast<int>(letters.find(letter))];
  }
  [[nodiscard]] int64_t size_of(const std::string& group) const {
    int64_t size = 1;
    for (const char letter : group) size *= length_of(letter);
    return size;
  }
  [[nodiscard]] std::string batch() const {
    return letters.substr(0, value.shape().has_batch() ? 1 : 0);
  }

  Variable value;
  std::string letters;
};

std::string those_of(std::string letters, auto is_wanted) {
  std::erase_if(letters, [&](char letter) { return !is_wanted(letter); });
  return letters;
}

Lettered keeping_only(const Lettered& x, const std::string& wanted) {
  const auto stays = [&](char letter) { return wanted.find(letter) != std::string::npos; };
  Ints axes;
  for (int64_t axis = 0; axis < std::ssize(x.letters); ++axis) {
    if (!stays(x.letters[axis])) axes.push_back(axis);
  }
  return axes.empty() ? x : Lettered{sum(x.value, {.axes = axes}), those_of(x.letters, stays)};
}

Variable in_order(const Lettered& x, const std::string& order) {
  if (order == x.letters) return x.value;
  Ints axes;
  for (const char letter : order) axes.push_back(static_cast<int64_t>(x.letters.find(letter)));
  return transpose(x.value, axes);
}

// With the batch axis, if it has one, and then one axis for each group of letters.
Variable grouped(const Lettered& x, std::initializer_list<std::string> groups) {
  std::string order = x.batch();
  Shape shape;
  if (!order.empty()) shape.push_back(kBatch);
  for (const std::string& group : groups) {
    order += group;
    shape.push_back(x.size_of(group));
  }
  return detail::shaped(in_order(x, order), shape);
}

// Of [batch?, shared, left, inner] and [batch?, shared, inner, right].
Variable stacked_product(const Lettered& a, const Lettered& b, const std::string& shared,
                         const std::string& left, const std::string& inner,
                         const std::string& right) {
  if (b.batch().empty() && shared.empty())
    return matmul(grouped(a, {left, inner}), grouped(b, {inner, right}));
  const Variable first = grouped(a, {shared, left, inner});
  if (a.size_of(left) * b.size_of(right) == 1) {
    return sum(first * grouped(b, {shared, right, inner}), {.axes = Ints{-1}});
  }
  if (b.letters == b.batch() + shared + right + inner && a.batch() == b.batch())
    return matmul(first, grouped(b, {shared, right, inner}), {.transpose_b = true});
  const Variable second = grouped(b, {shared, inner, right});
  if (a.size_of(inner) == 1) return first * second;
  if (a.batch() == b.batch()) return matmul(first, second);
  // A product for each weight is far quicker than one for each sample and weight.
  std::vector<Variable> products = split(first, a.size_of(shared), 1);
  const std::vector<Variable> weights = split(second, a.size_of(shared), 0);
  for (size_t i = 0; i < products.size(); ++i) {
    products[i] = matmul(products[i], reshape(weights[i], {b.size_of(inner), b.size_of(right)}));
  }
  return concat(products, 1);
}

Lettered contract(Lettered a, Lettered b, const std::string& wanted) {
  if (a.batch().empty() && !b.batch().empty()) std::swap(a, b);
  const std::string batch = a.batch();
  a = keeping_only(a, batch + wanted + b.letters);
  b = keeping_only(b, batch + wanted + a.letters);
  const std::string own = a.letters.substr(batch.size());
  const auto is_wanted = [&](char letter) { return wanted.find(letter) != std::string::npos; };
  const std::string shared = those_of(own, [&](char c) { return b.has(c) && is_wanted(c); });
  const std::string inner = those_of(own, [&](char c) { return b.has(c) && !is_wanted(c); });
  const std::string left = those_of(own, [&](char c) { return !b.has(c); });
  const std::string right = those_of(b.letters, [&](char c) { return !a.has(c); });
  const std::string letters = batch + shared + left + right;
  Shape shape;
  for (const char letter : letters) shape.push_back((a.has(letter) ? a : b).length_of(letter));
  return {detail::shaped(stacked_product(a, b, shared, left, inner, right), shape), letters};
}

std::string with_ellipsis(std::string letters, int64_t axes) {
  const size_t at = letters.find("...");
  const std::string rest = at == std::string::npos ? letters : std::string(letters).erase(at, 3);
  if (!std::ranges::all_of(rest, [](unsigned char c) { return std::isalpha(c) != 0; }))
    fail("'{}' is not a list of letters", letters);
  if (at == std::string::npos) return letters;
  return letters.replace(at, 3,
                         std::string("76543210").substr(8 - std::clamp<int64_t>(axes, 0, 8)));
}

void check_letters(std::span<const Lettered> operands, const std::string& result) {
  std::map<char, int64_t> lengths;
  std::string batch;
  const auto check_distinct = [](const std::string& letters) {
    for (const char letter : letters) {
      if (std::ranges::count(letters, letter) > 1) fail("'{}' has a letter twice", letters);
    }
  };
  for (const Lettered& x : operands) {
    if (std::ssize(x.letters) != x.value.shape().rank())
      fail("'{}' does not have a letter for each axis of '{}'", x.letters, x.value.name());
    if (!x.value.shape().is_static(1)) fail("lists must be pooled or padded first");
    check_distinct(x.letters);
    for (const char letter : x.letters) {
      if (lengths.try_emplace(letter, x.length_of(letter)).first->second != x.length_of(letter))
        fail("the axes '{}' differ in length", letter);
    }
    if (!batch.empty() && !x.batch().empty() && batch != x.batch())
      fail("the batch must have one letter; matmul with transpose_b pairs samples");
    if (batch.empty()) batch = x.batch();
  }
  check_distinct(result);
  for (const char letter : result) {
    if (!lengths.contains(letter)) fail("no operand has the axis '{}'", letter);
  }
}

}  // namespace

Variable einsum(std::string_view equation, const std::vector<Variable>& operands, Name name) {
  return detail::compose("einsum", operands, [&] {
    std::string text = those_of(std::string(equation), [](char c) { return c != ' '; });
    const size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow) + ',';
    if (std::ranges::count(inputs, ',') != std::ssize(operands))
      fail("'{}' is not for {} operands", equation, operands.size());
    std::vector<Lettered> all;
    int64_t most_unnamed = 0;
    for (size_t start = 0; const Variable& operand : operands) {
      const std::string own = inputs.substr(start, inputs.find(',', start) - start);
      start += own.size() + 1;
      const int64_t unnamed = operand.shape().rank() + 3 - std::ssize(own);
      if (own.find("...") != std::string::npos) most_unnamed = std::max(most_unnamed, unnamed);
      all.push_back({operand, with_ellipsis(own, unnamed)});
    }
    std::string once = those_of(
        inputs, [&](char c) { return c != ',' && c != '.' && std::ranges::count(inputs, c) == 1; });
    std::ranges::sort(once);
    const std::string result = with_ellipsis(
        arrow == std::string::npos ? "..." + once : text.substr(arrow + 2), most_unnamed);
    check_letters(all, result);
    Lettered product = all[0];
    for (size_t next = 1; next < all.size(); ++next) {
      std::string wanted = result;
      for (const Lettered& later : std::span(all).subspan(next + 1)) wanted += later.letters;
      product = contract(product, all[next], wanted);
    }
    return detail::named(in_order(keeping_only(product, result), result), name);
  });
}

}  // namespace cleave::nn
