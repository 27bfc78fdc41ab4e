#include "framework/checkpoints/pserver_file.h"

#include <algorithm>
#include <map>
#include <set>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/base/magnitude.h"

namespace cleave {
namespace {

// Writes one extent of a file in whole pieces, and checksums it on its way.
class Output {
 public:
  // The floats of a variable must be finite.
  Output(File& file, Extent& extent, std::string floats_of = {})
      : file_(&file),
        extent_(&extent),
        floats_of_(std::move(floats_of)),
        piece_(std::min<int64_t>(extent.bytes, kPieceBytes)),
        at_(extent.offset) {}

  void put(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      // Pieces end where the file's pages do.
      const size_t size = std::min<int64_t>(kPieceBytes - (at_ % kPieceBytes), end() - at_);
      if (size == 0) fail("a table has more rows than it has counted");
      const auto head = bytes.first(std::min(size - filled_, bytes.size()));
      bytes = bytes.subspan(head.size());
      if (head.size() == size) {
        write(head);
        continue;
      }
      std::copy_n(head.data(), head.size(), &piece_[filled_]);
      filled_ += head.size();
      if (filled_ == size) write(std::span(piece_).first(size));
    }
  }

  template <typename T>
  void put(const std::vector<T>& numbers) {
    put(std::as_bytes(std::span(numbers)));
  }

  void finish() {
    if (at_ != end()) fail("a table has fewer rows than it has counted");
    *extent_ = {extent_->offset, extent_->bytes, checksum_.value()};
  }

 private:
  [[nodiscard]] int64_t end() const { return extent_->offset + extent_->bytes; }

  void write(std::span<const std::byte> piece) {
    checksum_.add(piece);
    // A finite gradient can still overflow in the update. Such a save must not replace a good one.
    if (!floats_of_.empty() &&
        !all_finite({reinterpret_cast<const float*>(piece.data()), piece.size() / sizeof(float)})) {
      fail("'{}' holds NaN or infinity: an update has overflowed, so try a lower learning rate",
           floats_of_);
    }
    file_->write(at_, piece);
    at_ += std::ssize(piece);
    filled_ = 0;
  }

  File* file_;
  Extent* extent_;
  std::string floats_of_;
  std::vector<std::byte> piece_;
  size_t filled_ = 0;
  int64_t at_;
  Checksum checksum_;
};

// A tensor whose bytes are at hand, or else one with a part of each of a table's rows.
struct Source {
  SavedTensor tensor;
  std::span<const std::byte> bytes;
  const FileContents::Rows* table = nullptr;
  size_t column = 0;

  void put(const RowBatch& batch, Output& out) const {
    if (tensor.part == Part::kValues) return out.put(batch.columns[column]);
    if (tensor.part == Part::kIds) return out.put(batch.ids);
    out.put(tensor.part == Part::kAges ? batch.ages : batch.uses);
  }
};

void add_table(const FileContents::Rows& table, std::vector<Source>& sources) {
  for (size_t column = 0; const auto& [name, width] : table.columns) {
    sources.push_back({.tensor = {.name = name, .variable = name, .shape = {table.count, width}},
                       .table = &table,
                       .column = column++});
  }
  const auto numbers = [&name = table.columns[0].first](Part part, int64_t length) {
    return SavedTensor{.name = fmt::format("{}:{}", name, to_string(part)),
                       .variable = name,
                       .part = part,
                       .dtype = DType::kInt64,
                       .shape = {length}};
  };
  for (const auto& [part, has] : {std::pair(Part::kIds, true),
                                  {Part::kAges, table.has_ages},
                                  {Part::kUses, table.has_uses}}) {
    if (has) sources.push_back({.tensor = numbers(part, table.count), .table = &table});
  }
  const auto add_list = [&](Part part, const Ints& list) {
    if (!list.empty())
      sources.push_back({numbers(part, std::ssize(list)), std::as_bytes(std::span(list))});
  };
  add_list(Part::kWaitingIds, table.waiting.first);
  add_list(Part::kWaitingSteps, table.waiting.second);
  if (table.delta) add_list(Part::kGoneIds, table.delta->gone);
}

std::vector<Source> sources_of(const FileContents& contents) {
  std::vector<Source> sources;
  sources.reserve(contents.dense.size());
  for (const FileContents::Dense& dense : contents.dense) {
    sources.push_back({{.name = dense.name,
                        .variable = dense.variable,
                        .first_row = dense.first_row,
                        .dtype = dense.value.dtype(),
                        .shape = dense.value.shape()},
                       dense.value.bytes()});
  }
  for (const FileContents::Rows& table : contents.tables) {
    const size_t first = sources.size();
    add_table(table, sources);
    if (!table.delta) continue;
    // So that no other reader takes them for the whole table.
    for (Source& source : std::span(sources).subspan(first)) source.tensor.name.insert(0, "delta:");
  }
  // The format allows no gaps, so the widest elements go first to keep all of them aligned.
  std::ranges::stable_sort(sources, std::greater{},
                           [](const Source& source) { return size_of(source.tensor.dtype); });
  return sources;
}

void write_tensors(const FileContents& contents, std::span<const Source> sources,
                   std::span<SavedTensor> tensors, File& file) {
  const auto output_for = [&](size_t i) {
    const bool has_floats = tensors[i].dtype == DType::kFloat32;
    return Output(file, tensors[i].extent, has_floats ? tensors[i].variable : "");
  };
  std::map<const FileContents::Rows*, std::vector<size_t>> of_table;
  for (size_t i = 0; i < sources.size(); ++i) of_table[sources[i].table].push_back(i);
  for (const size_t i : of_table[nullptr]) {
    Output out = output_for(i);
    out.put(sources[i].bytes);
    out.finish();
  }
  for (const FileContents::Rows& table : contents.tables) {
    const std::vector<size_t>& own = of_table[&table];
    std::vector<Output> outs;
    std::ranges::transform(own, std::back_inserter(outs), output_for);
    table.read([&](const RowBatch& batch) {
      for (size_t i = 0; i < own.size(); ++i) sources[own[i]].put(batch, outs[i]);
    });
    std::ranges::for_each(outs, &Output::finish);
  }
}

}  // namespace

void write_pserver_file(const FileContents& contents, const std::filesystem::path& folder,
                        SavedFile& saved) {
  const std::vector<Source> sources = sources_of(contents);
  std::set<std::string> taken{"__metadata__"};  // which safetensors reserves
  for (const Source& source : sources) {
    SavedTensor& tensor = saved.tensors.emplace_back(source.tensor);
    while (!taken.insert(tensor.name).second) tensor.name += '_';
    tensor.extent.bytes = tensor.shape.elements() * static_cast<int64_t>(size_of(tensor.dtype));
  }
  for (const FileContents::Rows& table : contents.tables) {
    if (table.delta)
      saved.deltas[table.columns[0].first] = {table.delta->steps, table.delta->rows_after};
  }
  const std::string header = safetensors_header(saved.tensors);
  saved.bytes = saved.header.bytes = std::ssize(header);
  for (SavedTensor& tensor : saved.tensors)
    tensor.extent.offset = std::exchange(saved.bytes, saved.bytes + tensor.extent.bytes);
  File file = File::create(folder / saved.path, saved.bytes);
  try {
    Output out(file, saved.header);
    out.put(std::as_bytes(std::span(header)));
    out.finish();
    write_tensors(contents, sources, saved.tensors, file);
    file.sync_and_close();
    sync_folder(file.path().parent_path());
    if (!is_remote(folder)) saved.version = File::open(file.path()).version();
  } catch (const Error&) {
    remove_if_possible(file.path());
    throw;
  }
}

}  // namespace cleave
