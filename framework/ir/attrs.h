#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace cleave {

using Ints = std::vector<int64_t>;
using Reals = std::vector<double>;
using Names = std::vector<std::string>;
using Attr = std::variant<bool, int64_t, double, std::string, Ints, Reals, Names>;

// The constants of an op, a variable or a program, sorted by name.
// An empty list has no element type: it reads as any kind of list.
class Attrs {
 public:
  using Entry = std::pair<std::string, Attr>;

  Attrs() = default;
  Attrs(std::initializer_list<Entry> entries);

  void set(std::string_view name, Attr value);
  void erase(std::string_view name);
  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }

  // T is one of Attr's alternatives. Throws if the attribute is missing or of another type.
  template <typename T>
  [[nodiscard]] const T& get(std::string_view name) const;
  template <typename T>
  [[nodiscard]] std::optional<T> get_if(std::string_view name) const {
    return has(name) ? std::optional(get<T>(name)) : std::nullopt;
  }
  template <typename T>
  [[nodiscard]] T get_or(std::string_view name, T fallback) const {
    return get_if<T>(name).value_or(std::move(fallback));
  }
  [[nodiscard]] bool flag(std::string_view name) const { return get_or(name, false); }

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }
  bool operator==(const Attrs& other) const;

 private:
  [[nodiscard]] const Attr* find(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace cleave
