#include "framework/ir/attrs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "framework/base/error.h"

namespace cleave {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Attr>> kTypeNames{
    "true or false",      "an integer",      "a real number",    "a string",
    "a list of integers", "a list of reals", "a list of strings"};

template <typename T>
constexpr bool kIsList =
    std::is_same_v<T, Ints> || std::is_same_v<T, Reals> || std::is_same_v<T, Names>;

bool is_empty_list(const Attr& value) {
  return std::visit(
      []<typename T>(const T& held) {
        if constexpr (kIsList<T>) return held.empty();
        return false;
      },
      value);
}

}  // namespace

Attrs::Attrs(std::initializer_list<Entry> entries) {
  for (const auto& [name, value] : entries) set(name, value);
}

void Attrs::set(std::string_view name, Attr value) {
  if (is_empty_list(value)) value = Ints{};
  const auto at = std::ranges::lower_bound(entries_, name, std::less<>{}, &Entry::first);
  if (at != entries_.end() && at->first == name) {
    at->second = std::move(value);
  } else {
    entries_.emplace(at, name, std::move(value));
  }
}

void Attrs::erase(std::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == name; });
}

// An op that holds a NaN must still equal itself.
bool Attrs::operator==(const Attrs& other) const {
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  return std::ranges::equal(entries_, other.entries_, [&](const Entry& a, const Entry& b) {
    if (a.first != b.first || a.second.index() != b.second.index()) return false;
    if (const auto* number = std::get_if<double>(&a.second))
      return same(*number, std::get<double>(b.second));
    if (const auto* numbers = std::get_if<Reals>(&a.second))
      return std::ranges::equal(*numbers, std::get<Reals>(b.second), same);
    return a.second == b.second;
  });
}

const Attr* Attrs::find(std::string_view name) const {
  const auto at = std::ranges::find(entries_, name, &Entry::first);
  return at == entries_.end() ? nullptr : &at->second;
}

template <typename T>
const T& Attrs::get(std::string_view name) const {
  const Attr* value = find(name);
  if (value == nullptr) fail("the attribute '{}' is missing", name);
  if (const T* held = std::get_if<T>(value)) return *held;
  if constexpr (kIsList<T>) {
    static const T empty;
    if (is_empty_list(*value)) return empty;
  }
  fail("the attribute '{}' must be {}, not {}", name, kTypeNames.at(Attr(T{}).index()),
       kTypeNames.at(value->index()));
}

template const bool& Attrs::get(std::string_view) const;
template const int64_t& Attrs::get(std::string_view) const;
template const double& Attrs::get(std::string_view) const;
template const std::string& Attrs::get(std::string_view) const;
template const Ints& Attrs::get(std::string_view) const;
template const Reals& Attrs::get(std::string_view) const;
template const Names& Attrs::get(std::string_view) const;

}  // namespace cleave
