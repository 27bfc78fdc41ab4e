#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/data/integers.h"
#include "engine/data/list_profile.h"
#include "engine/data/schema.h"

namespace cleave::data {

// The ways in which one column is used.
using Uses = std::vector<Column>;

// Decides them from its profile.
class ColumnUses {
 public:
  struct Options {
    std::string source;  // for messages
    std::string list_separator;
    std::string scaling;
    std::optional<std::string> hashed_as;  // if the user has said that it holds ids
    const LabelViews& labels;
  };

  ColumnUses(const Profile& profile, Options options);

  // From its values and how they bear on the label.
  [[nodiscard]] Uses inferred() const;
  // In a role that the user has given it.
  [[nodiscard]] Uses given(ColumnRole role) const;
  // Whole, in the role of a program's input.
  [[nodiscard]] Column whole(ColumnRole role) const;
  // As the time that puts events in order.
  [[nodiscard]] Column as_order() const;
  // The role that suits it by its spelling and its name alone.
  [[nodiscard]] ColumnRole plain_role() const;

 private:
  [[nodiscard]] Column as(ColumnRole role) const;
  [[nodiscard]] Uses ignored(std::string reason) const;
  [[nodiscard]] std::optional<Uses> by_format() const;
  [[nodiscard]] std::optional<Uses> by_typed_header() const;
  [[nodiscard]] const ListProfile& list_profile() const;
  [[nodiscard]] bool holds_lists() const;
  [[nodiscard]] Uses of_lists(bool are_ids) const;
  [[nodiscard]] Uses of_integers() const;
  [[nodiscard]] Uses of_text() const;
  [[nodiscard]] Uses of_times(TimeFormat format) const;
  [[nodiscard]] std::optional<TimeFormat> time_format_of_numbers() const;
  void check_amounts() const;

  const Profile& profile_;
  const Sample& sample_;
  Options options_;
  mutable std::optional<ListProfile> list_profile_;
};

}  // namespace cleave::data
