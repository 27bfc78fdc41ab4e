#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/column_uses.h"

namespace cleave::data {

// A sample of the data, together with what the user says of its columns.
class Inference {
 public:
  // `expected` tells what is known of the files. `searches` is as in take_sample.
  Inference(const Sources& sources, const Roles& roles, ReadOptions read, Expected expected,
            int64_t rows, bool searches);

  [[nodiscard]] const Sample& sample() const { return sample_; }
  [[nodiscard]] int place_of(const std::string& name) const;
  [[nodiscard]] const Profile& profile(int place);
  [[nodiscard]] std::optional<ColumnRole> given_role(int place) const;
  // How the files were read, with no column yet.
  [[nodiscard]] Schema empty_schema() const;

  // Throws if it names a column that the data lacks, or gives one two roles.
  void follow(const Roles& roles);
  // With the user's scaling for that column, or else `scaling`.
  [[nodiscard]] ColumnUses uses(int place, const std::string& scaling);
  // Those of the columns at these places, which it works out on several threads.
  [[nodiscard]] Uses infer(const std::vector<int>& places, LabelViews labels);

 private:
  std::string source_;
  ReadOptions read_;
  Sample sample_;
  std::string scaling_;
  std::vector<std::optional<Profile>> profiles_;
  LabelViews labels_;
  std::map<int, ColumnRole> given_;
  std::map<int, std::string> hashed_as_;
  std::map<int, std::string> scaling_of_;
};

}  // namespace cleave::data
