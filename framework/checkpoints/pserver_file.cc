#include "framework/checkpoints/pserver_file.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <set>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/base/magnitude.h"
#include "framework/tables/admission.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

constexpr int64_t kFloatsAhead = 1024;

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

  void put(int64_t number) { put(std::as_bytes(std::span(&number, 1))); }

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

// A tensor that is made all at once, or else of a part of each of a table's rows.
struct Source {
  SavedTensor tensor;
  std::function<void(Output&)> produce;
  const Table* table = nullptr;
  std::function<void(const float* row, Output&)> produce_row;
};

void add_table(const Var& var, const Table& table, int column, int64_t rows,
               std::vector<Source>& sources) {
  const std::string name = var.whole_name();
  const RowLayout& layout = table.layout();
  const RowLayout::Column& stored = layout.columns[column];
  const auto put_column = [&, column, widened = std::vector<float>(stored.width)](
                              const float* row, Output& out) mutable {
    // Rows are visited in the order in which they lie in memory.
    __builtin_prefetch(row + stored.offset + kFloatsAhead);
    const bool is_wide = stored.dtype == RowDtype::kFloat32;
    if (!is_wide) table.get({&row, 1}, column, widened.data());
    out.put(std::as_bytes(std::span(is_wide ? row + stored.offset : widened.data(), stored.width)));
  };
  sources.push_back(
      {.tensor = {.name = name, .variable = name, .shape = {rows, table.width(column)}},
       .table = &table,
       .produce_row = put_column});
  if (column != 0) return;
  const auto numbers = [&](Part part, int64_t length) {
    return SavedTensor{.name = fmt::format("{}:{}", name, to_string(part)),
                       .variable = name,
                       .part = part,
                       .dtype = DType::kInt64,
                       .shape = {length}};
  };
  const auto add_by_row = [&](Part part, auto number_of) {
    sources.push_back(
        {.tensor = numbers(part, rows),
         .table = &table,
         .produce_row = [=](const float* row, Output& out) { out.put(number_of(row)); }});
  };
  if (layout.has_stamps) {
    add_by_row(Part::kIds, [&](const float* row) { return int64_t{layout.stamp(row).id}; });
  } else {
    sources.push_back({numbers(Part::kIds, rows),
                       [&](Output& out) { table.for_each_id([&](int64_t id) { out.put(id); }); }});
  }
  if (layout.expire_after || layout.max_rows) {
    add_by_row(Part::kAges, [&](const float* row) { return table.age_of(row); });
  }
  if (layout.max_rows) {
    add_by_row(Part::kUses, [&](const float* row) { return int64_t{layout.stamp(row).uses}; });
  }
  if (const auto waiting = static_cast<int64_t>(table.admission().size()); waiting > 0) {
    sources.push_back({numbers(Part::kWaitingIds, waiting), [&](Output& out) {
                         table.admission().for_each([&](int64_t id, int64_t) { out.put(id); });
                       }});
    sources.push_back({numbers(Part::kWaitingSteps, waiting), [&](Output& out) {
                         table.admission().for_each(
                             [&](int64_t, int64_t steps) { out.put(steps); });
                       }});
  }
}

void add_scope(const Scope& scope, std::vector<Source>& sources) {
  std::map<const Table*, int64_t> rows;  // to count them can take a pass over the disk
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    const Value& value = scope.at(var.name);
    if (var.is_table()) {
      const Table& table = *value.table;
      if (!rows.contains(&table)) rows[&table] = table.size();
      add_table(var, table, value.column, rows[&table], sources);
      continue;
    }
    sources.push_back({{.name = var.name,
                        .variable = var.whole_name(),
                        .first_row = var.first_row(),
                        .dtype = value.data.dtype(),
                        .shape = value.data.shape()},
                       [&value](Output& out) { out.put(value.data.bytes()); }});
  }
}

std::vector<Source> sources_of(std::span<Scope* const> scopes) {
  std::vector<Source> sources;
  for (const Scope* scope : scopes) add_scope(*scope, sources);
  // The format allows no gaps, so the widest elements go first to keep all of them aligned.
  std::ranges::stable_sort(sources, std::greater{},
                           [](const Source& source) { return size_of(source.tensor.dtype); });
  return sources;
}

// One pass over a table's rows makes all its tensors, since those rows may be on a disk.
void write_tensors(std::span<const Source> sources, std::span<SavedTensor> tensors, File& file) {
  const auto output_for = [&](size_t i) {
    const bool has_floats = tensors[i].dtype == DType::kFloat32;
    return Output(file, tensors[i].extent, has_floats ? tensors[i].variable : "");
  };
  std::map<const Table*, std::vector<size_t>> of_table;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].table != nullptr) of_table[sources[i].table].push_back(i);
  }
  for (size_t first = 0; first < sources.size(); ++first) {
    const Table* table = sources[first].table;
    if (table == nullptr) {
      Output out = output_for(first);
      sources[first].produce(out);
      out.finish();
    } else if (const std::vector<size_t>& own = of_table[table]; own[0] == first) {
      std::vector<Output> outs;
      std::ranges::transform(own, std::back_inserter(outs), output_for);
      table->for_each_row([&](const float* row) {
        for (size_t i = 0; i < own.size(); ++i) sources[own[i]].produce_row(row, outs[i]);
      });
      std::ranges::for_each(outs, &Output::finish);
    }
  }
}

}  // namespace

SavedFile write_pserver_file(std::span<Scope* const> scopes, PserverPlace place,
                             const std::filesystem::path& save) {
  const std::vector<Source> sources = sources_of(scopes);
  SavedFile saved{.place = place};
  std::set<std::string> taken{"__metadata__"};  // which safetensors reserves
  for (const Source& source : sources) {
    SavedTensor& tensor = saved.tensors.emplace_back(source.tensor);
    while (!taken.insert(tensor.name).second) tensor.name += '_';
    tensor.extent.bytes = tensor.shape.elements() * static_cast<int64_t>(size_of(tensor.dtype));
  }
  const std::string header = safetensors_header(saved.tensors);
  int64_t end = saved.header.bytes = std::ssize(header);
  for (SavedTensor& tensor : saved.tensors)
    tensor.extent.offset = std::exchange(end, end + tensor.extent.bytes);
  File file = File::create(save / saved.file_name());
  try {
    Output out(file, saved.header);
    out.put(std::as_bytes(std::span(header)));
    out.finish();
    write_tensors(sources, saved.tensors, file);
    file.sync_and_close();
    sync_folder(save);
  } catch (const Error&) {
    std::error_code ignored;
    std::filesystem::remove(file.path(), ignored);
    throw;
  }
  return saved;
}

}  // namespace cleave
