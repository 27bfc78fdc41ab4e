#include "framework/checkpoints/saved_rows.h"

#include <algorithm>
#include <numeric>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/tables/row_index.h"

namespace cleave {
namespace {

Ints read_numbers(const OpenFile& from, const SavedTensor* tensor) {
  if (tensor == nullptr) return {};
  Ints numbers(tensor->shape.rows());
  from.file()->read(tensor->extent.offset, std::as_writable_bytes(std::span(numbers)));
  return numbers;
}

// The rows that fill about a piece, with their ids and a slot.
int64_t rows_at_once(const SavedFile& saved, const std::string& table) {
  const int64_t width = saved.find(table, Part::kValues)->shape.row_size();
  return std::max<int64_t>(1,
                           static_cast<int64_t>(kPieceBytes / sizeof(float)) / ((2 * width) + 2));
}

}  // namespace

OpenFile::OpenFile(File opened, const SavedFile& saved, bool stays)
    : saved(&saved), path_(opened.path()) {
  if (const int64_t size = opened.size(); size != saved.bytes) {
    fail("{} is {}: it has {} bytes, not {}", path_.string(),
         size < saved.bytes ? "cut short" : "damaged", size, saved.bytes);
  }
  if (stays) file_ = std::make_shared<const File>(std::move(opened));
}

std::shared_ptr<const File> OpenFile::file() const {
  return file_ ? file_ : std::make_shared<const File>(File::open(path_));
}

void OpenFile::check(const Extent& extent) const {
  std::vector<std::byte> buffer(std::min<size_t>(kPieceBytes, extent.bytes));
  const std::shared_ptr<const File> opened = file();
  Checksum checksum;
  for (int64_t done = 0; done < extent.bytes; done += std::ssize(buffer)) {
    const auto piece = std::span(buffer).first(std::min(std::ssize(buffer), extent.bytes - done));
    opened->read(extent.offset + done, piece);
    checksum.add(piece);
  }
  if (checksum.value() != extent.checksum)
    fail("{} is damaged: its checksum does not match", path_.string());
}

void SavedRows::Batch::keep_if(absl::FunctionRef<bool(int64_t id)> wanted) {
  size_t kept = 0;
  for (size_t i = 0; i < ids_.size(); ++i) {
    ids_[kept] = ids_[i];
    places_[kept] = places_[i];
    kept += wanted(ids_[i]) ? 1 : 0;
  }
  ids_.resize(kept);
  places_.resize(kept);
}

template <typename T>
void SavedRows::Batch::read(const SavedTensor* tensor, std::vector<T>& out) const {
  if (tensor == nullptr) return out.clear();
  const int64_t width = tensor->shape.row_size();
  out.resize(count_ * width);
  file_->read(tensor->extent.offset + (first_ * width * int64_t{sizeof(T)}),
              std::as_writable_bytes(std::span(out)));
  for (size_t i = 0; i < places_.size(); ++i) {
    if (places_[i] != i) std::copy_n(&out[places_[i] * width], width, &out[i * width]);
  }
  out.resize(places_.size() * width);
}

void SavedRows::Batch::read_values(const std::string& variable, std::vector<float>& out) const {
  read(saved_->find(variable, Part::kValues), out);
}

void SavedRows::Batch::read_ages(Ints& out) const {
  read(saved_->find(*table_, Part::kAges), out);
  for (int64_t& age : out) age = std::min(age, INT64_MAX - steps_since_) + steps_since_;
}

void SavedRows::Batch::read_uses(Ints& out) const { read(saved_->find(*table_, Part::kUses), out); }

SavedRows::SavedRows(std::span<const OpenFile> files, std::string table)
    : table_(std::move(table)) {
  size_t count = 1;
  while (count < files.size() && files[count - 1].saved->deltas.contains(table_)) ++count;
  files_ = files.first(count);
}

bool SavedRows::is_whole() const { return !files_.back().saved->deltas.contains(table_); }

int64_t SavedRows::row_count() const {
  const SavedFile& newest = *files_[0].saved;
  const auto delta = newest.deltas.find(table_);
  return delta == newest.deltas.end() ? newest.find(table_, Part::kIds)->shape.rows()
                                      : delta->second.rows_after;
}

int64_t SavedRows::steps() const {
  int64_t steps = 0;
  for (const OpenFile& file : files_.first(files_.size() - (is_whole() ? 1 : 0)))
    steps += file.saved->deltas.at(table_).steps;
  return steps;
}

void SavedRows::check(const std::string& variable) const {
  for (const OpenFile& file : files_) {
    for (const SavedTensor& tensor : file.saved->tensors) {
      if (tensor.variable == variable) file.check(tensor.extent);
    }
  }
}

void SavedRows::check_ids() const {
  for (const OpenFile& file : files_) {
    for (const Part part : {Part::kIds, Part::kGoneIds}) {
      if (const SavedTensor* ids = file.saved->find(table_, part)) file.check(ids->extent);
    }
  }
}

Ints SavedRows::read(absl::FunctionRef<void(Batch& batch)> visit) const {
  RowIndex settled(PageSize::kSmall);  // by the newer files
  std::vector<RowIndex::Row> found;
  Ints gone;
  Batch batch;
  batch.table_ = &table_;
  for (const OpenFile& file : files_) {
    const SavedFile& saved = *file.saved;
    const auto delta = saved.deltas.find(table_);
    const SavedTensor* ids = saved.find(table_, Part::kIds);
    const int64_t at_once = rows_at_once(saved, table_);
    batch.saved_ = &saved;
    batch.file_ = file.file();
    for (batch.first_ = 0; batch.first_ < ids->shape.rows(); batch.first_ += at_once) {
      batch.count_ = std::min(at_once, ids->shape.rows() - batch.first_);
      batch.places_.resize(batch.count_);
      std::iota(batch.places_.begin(), batch.places_.end(), 0U);
      batch.read(ids, batch.ids_);
      if (settled.size() > 0) {
        found.resize(batch.count_);
        settled.find(batch.ids_, found);
        size_t next = 0;
        batch.keep_if([&](int64_t) { return found[next++] == RowIndex::kNone; });
      }
      if (delta != saved.deltas.end()) {
        settled.prefetch(batch.ids_);
        for (const int64_t id : batch.ids_) {
          if (settled.find(id) == RowIndex::kNone) settled.insert(id, 1);
        }
      }
      if (!batch.ids_.empty()) visit(batch);
    }
    if (delta == saved.deltas.end()) break;
    batch.steps_since_ += delta->second.steps;
    for (const int64_t id : read_numbers(file, saved.find(table_, Part::kGoneIds))) {
      if (settled.find(id) != RowIndex::kNone) continue;
      settled.insert(id, 1);
      gone.push_back(id);
    }
  }
  return gone;
}

std::pair<Ints, Ints> SavedRows::waiting() const {
  RowIndex settled(PageSize::kSmall);  // by a later mention
  Ints forgotten;
  Ints ids;
  Ints counts;
  for (const OpenFile& file : files_) {
    const Ints steps = read_numbers(file, file.saved->find(table_, Part::kWaitingSteps));
    if (steps.empty()) continue;
    const Ints listed = read_numbers(file, file.saved->find(table_, Part::kWaitingIds));
    for (size_t i = steps.size(); i-- > 0;) {
      if (settled.find(listed[i]) != RowIndex::kNone) continue;
      if (file.saved->deltas.contains(table_)) settled.insert(listed[i], 1);
      (steps[i] > 0 ? ids : forgotten).push_back(listed[i]);
      if (steps[i] > 0) counts.push_back(steps[i]);
    }
  }
  if (!is_whole()) ids.insert(ids.end(), forgotten.begin(), forgotten.end());
  counts.resize(ids.size());
  std::ranges::reverse(ids);
  std::ranges::reverse(counts);
  return {std::move(ids), std::move(counts)};
}

}  // namespace cleave
