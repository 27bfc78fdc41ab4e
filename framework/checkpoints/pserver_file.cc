#include "framework/checkpoints/pserver_file.h"

#include <algorithm>
#include <cstring>
#include <functional>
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

// Appends to a file in whole pieces, and checksums each run of bytes on its way.
class Output {
 public:
  explicit Output(File& file) : file_(&file), piece_(kPieceBytes) {}

  void put(std::span<const std::byte> bytes) {
    while (bytes.size() >= piece_.size() - filled_) {
      const auto head = bytes.first(piece_.size() - filled_);
      bytes = bytes.subspan(head.size());
      if (filled_ == 0) {
        write(head);
      } else {
        std::copy_n(head.data(), head.size(), &piece_[filled_]);
        write(piece_);
      }
    }
    std::ranges::copy(bytes, &piece_[filled_]);
    filled_ += bytes.size();
  }

  void put(int64_t number) { put(std::as_bytes(std::span(&number, 1))); }

  // Covers what was put since the last call.
  Extent end_extent() {
    hash(std::span(piece_).first(filled_));
    hashed_ = filled_;
    const int64_t end = written_ + static_cast<int64_t>(filled_);
    const int64_t start = std::exchange(start_, end);
    return {start, end - start, std::exchange(checksum_, {}).value()};
  }

  // What is put from now on is this variable's, and must be finite if it is of floats.
  void begin_extent(const SavedTensor& tensor) { tensor_ = &tensor; }

  void flush() { write(std::span(piece_).first(filled_)); }

 private:
  void hash(std::span<const std::byte> piece) {
    const auto fresh = piece.subspan(hashed_);
    checksum_.add(fresh);
    if (tensor_ == nullptr || tensor_->dtype != DType::kFloat32) return;
    // A finite gradient can still overflow in the update. Such a save must not replace a good one.
    if (!all_finite({reinterpret_cast<const float*>(fresh.data()), fresh.size() / sizeof(float)})) {
      fail("'{}' holds NaN or infinity: an update has overflowed, so try a lower learning rate",
           tensor_->variable);
    }
  }

  void write(std::span<const std::byte> piece) {
    hash(piece);
    file_->write(written_, piece);
    written_ += std::ssize(piece);
    filled_ = hashed_ = 0;
  }

  File* file_;
  const SavedTensor* tensor_ = nullptr;
  std::vector<std::byte> piece_;
  size_t filled_ = 0;
  size_t hashed_ = 0;  // of those, the bytes of earlier extents
  int64_t written_ = 0;
  int64_t start_ = 0;
  Checksum checksum_;
};

struct Source {
  SavedTensor tensor;
  std::function<void(Output&)> produce;
};

void put_column(const Table& table, int column, Output& out) {
  const RowLayout::Column& stored = table.layout().columns[column];
  std::vector<float> widened(stored.width);
  table.for_each_row([&](const float* row) {
    // Rows are visited in the order in which they lie in memory.
    __builtin_prefetch(row + stored.offset + kFloatsAhead);
    if (stored.dtype == RowDtype::kFloat32) {
      out.put(std::as_bytes(std::span(row + stored.offset, stored.width)));
    } else {
      table.get({&row, 1}, column, widened.data());
      out.put(std::as_bytes(std::span(widened)));
    }
  });
}

void add_table(const Var& var, const Table& table, int column, std::vector<Source>& sources) {
  const std::string name = var.whole_name();
  const int64_t rows = table.size();
  const RowLayout& layout = table.layout();
  sources.push_back({{.name = name, .variable = name, .shape = {rows, table.width(column)}},
                     [&table, column](Output& out) { put_column(table, column, out); }});
  if (column != 0) return;
  const auto add = [&](Part part, int64_t length, std::function<void(Output&)> produce) {
    sources.push_back({{.name = fmt::format("{}:{}", name, to_string(part)),
                        .variable = name,
                        .part = part,
                        .dtype = DType::kInt64,
                        .shape = {length}},
                       std::move(produce)});
  };
  add(Part::kIds, rows,
      [&table](Output& out) { table.for_each_id([&](int64_t id) { out.put(id); }); });
  if (layout.expire_after || layout.max_rows) {
    add(Part::kAges, rows, [&table](Output& out) {
      table.for_each_row([&](const float* row) { out.put(table.age_of(row)); });
    });
  }
  if (layout.max_rows) {
    add(Part::kUses, rows, [&](Output& out) {
      table.for_each_row([&](const float* row) { out.put(int64_t{layout.stamp(row).uses}); });
    });
  }
  if (const auto waiting = static_cast<int64_t>(table.admission().size()); waiting > 0) {
    add(Part::kWaitingIds, waiting, [&table](Output& out) {
      table.admission().for_each([&](int64_t id, int64_t) { out.put(id); });
    });
    add(Part::kWaitingSteps, waiting, [&table](Output& out) {
      table.admission().for_each([&](int64_t, int64_t steps) { out.put(steps); });
    });
  }
}

void add_scope(const Scope& scope, std::vector<Source>& sources) {
  for (const Var& var : scope.program().vars()) {
    if (!var.persistent()) continue;
    const Value& value = scope.at(var.name);
    if (var.is_table()) {
      add_table(var, *value.table, value.column, sources);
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
  File file = File::create(save / saved.file_name());
  try {
    Output out(file);
    out.put(std::as_bytes(std::span(header)));
    saved.header = out.end_extent();
    for (size_t i = 0; i < sources.size(); ++i) {
      out.begin_extent(sources[i].tensor);
      sources[i].produce(out);
      saved.tensors[i].extent = out.end_extent();
    }
    out.flush();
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
