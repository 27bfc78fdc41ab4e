#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "framework/ir/attrs.h"

namespace cleave::data {

// The form in which names are compared: lower case, without spaces, '_' and '-'.
std::string column_key(std::string_view name);
// The same, but with accents as they were written.
std::string uncomposed_key(std::string_view name);

// "user_id:token" as "user_id" and "token". The type is empty unless it is one of RecBole's.
std::pair<std::string_view, std::string_view> name_and_type(std::string_view header);

// Finds columns by name, with or without the type that their header gives.
class ColumnIndex {
 public:
  ColumnIndex() = default;
  explicit ColumnIndex(const Names& columns);

  void add(std::string_view name);
  // Throws if two columns have that name.
  [[nodiscard]] std::optional<int> find(std::string_view name) const;
  // The same, but a name that no column has may be "last" or a place from 1, among the first `own`.
  [[nodiscard]] std::optional<int> find_name_or_place(std::string_view name, int own) const;
  [[nodiscard]] bool contains(std::string_view name) const;

 private:
  std::unordered_multimap<std::string, int> places_;
};

// label, I1 to I13, C1 to C26.
const Names& criteo_columns();
inline constexpr int kCriteoCounts = 13;
inline constexpr int kCriteoCategories = 26;
// Whether these are Criteo's, with or without the label, and with at most one more.
bool has_criteo_features(const Names& columns);

// The columns of libsvm and libffm besides "label". A list's values are named after it.
inline constexpr std::string_view kFeaturesColumn = "features";
inline constexpr std::string_view kWeightsSuffix = ".weights";

}  // namespace cleave::data
