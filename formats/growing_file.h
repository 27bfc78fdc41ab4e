#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "formats/source.h"

namespace cleave::data {

// A file that its writer may not have finished.
class GrowingFile {
 public:
  // A file that has not changed for so long counts as finished.
  static constexpr std::chrono::seconds kRest{30};
  enum class Change : uint8_t { kNone, kChanged, kGone };

  explicit GrowingFile(std::string path) : path_(std::move(path)) {}

  // What has happened since the last look. The other calls tell of the file as this one saw it.
  // An object in a store is always finished, and is not asked for if its listed version is known.
  Change look(const std::string& listed_version = {});
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int64_t size() const { return size_; }
  // Changes when another file takes its name. Reading then fails until the next look.
  [[nodiscard]] uint64_t inode() const { return inode_; }
  // Time since the last look does not count, since the file may have changed in it.
  [[nodiscard]] bool has_rested(std::chrono::seconds time = kRest) const;
  // Whether an error in reading it may be because it is not whole yet, or no longer there.
  [[nodiscard]] bool may_explain_an_error() const;

  // Whether it is text that is stored as it is, so that lines can be added to it.
  [[nodiscard]] bool is_plain_text() const;
  // Without a last line of plain text that may not be whole yet.
  [[nodiscard]] int64_t readable_bytes() const;
  // Whether a line of plain text goes on across this place.
  [[nodiscard]] bool is_within_line(int64_t place) const;
  // Of the last few bytes before that place.
  [[nodiscard]] uint64_t hash_before(int64_t place) const;
  // Plain text ends at `end`. After that has been raised, a reader that had come to it can go on.
  [[nodiscard]] Source source(std::shared_ptr<const int64_t> end) const;

 private:
  Change look_at_object(const std::string& listed_version);
  [[nodiscard]] bool is_still_at_rest() const;
  [[nodiscard]] std::string bytes_between(int64_t first, int64_t end) const;

  std::string path_;
  int64_t size_ = 0;
  uint64_t inode_ = 0;
  std::string version_;
  std::chrono::nanoseconds modified_ = std::chrono::nanoseconds::min();
  std::chrono::steady_clock::time_point changed_at_;
  std::chrono::steady_clock::time_point looked_at_;
};

}  // namespace cleave::data
