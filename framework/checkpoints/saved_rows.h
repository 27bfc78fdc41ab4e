#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/base/file.h"
#include "framework/checkpoints/manifest.h"

namespace cleave {

// A pserver's file, open to be read.
class OpenFile {
 public:
  // Throws unless it has the size that `saved` gives. That must outlive this. Unless it `stays`
  // open, it is opened again for each use, so that long chains on many pservers need few
  // descriptors.
  OpenFile(File opened, const SavedFile& saved, bool stays = true);

  [[nodiscard]] std::shared_ptr<const File> file() const;
  void check(const Extent& extent) const;

  const SavedFile* saved;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const File> file_;
};

// One pserver's rows of a table, as some consecutive files of a chain have them. Each id comes from
// the newest file that has it. Only the checks compare checksums.
class SavedRows {
 public:
  // Some rows of one file. Only their ids have been read.
  class Batch {
   public:
    [[nodiscard]] const Ints& ids() const { return ids_; }
    // Leaves only the rows for whose ids `wanted` is true.
    void keep_if(absl::FunctionRef<bool(int64_t id)> wanted);
    // Of the table or one of its slots.
    void read_values(const std::string& variable, std::vector<float>& out) const;
    // Each gives nothing if the table does not count that.
    void read_ages(Ints& out) const;
    void read_uses(Ints& out) const;

   private:
    friend class SavedRows;

    template <typename T>
    void read(const SavedTensor* tensor, std::vector<T>& out) const;

    const std::string* table_ = nullptr;
    const SavedFile* saved_ = nullptr;
    std::shared_ptr<const File> file_;
    int64_t steps_since_ = 0;
    int64_t first_ = 0;
    int64_t count_ = 0;
    Ints ids_;
    std::vector<uint32_t> places_;  // of those, among the `count_`
  };

  // The files are the newest first. It uses none beyond the first that has the table whole.
  SavedRows(std::span<const OpenFile> files, std::string table);

  // If not, it has only what changed in these files.
  [[nodiscard]] bool is_whole() const;
  // Of the whole table.
  [[nodiscard]] int64_t row_count() const;
  [[nodiscard]] int64_t steps() const;

  // Of the table or one of its slots.
  void check(const std::string& variable) const;
  void check_ids() const;
  // Returns the ids that went in these files and have not come back.
  Ints read(absl::FunctionRef<void(Batch& batch)> visit) const;
  // The ids that await admission, and their counts. Unless it is whole, those that were forgotten
  // come first, with a count of 0.
  [[nodiscard]] std::pair<Ints, Ints> waiting() const;

 private:
  std::span<const OpenFile> files_;
  std::string table_;
};

}  // namespace cleave
