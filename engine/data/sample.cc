#include "engine/data/sample.h"

#include <algorithm>
#include <set>

#include "formats/row_reader.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

constexpr size_t kMostSources = 16;
constexpr int64_t kCriteoRows = 10'000;  // its roles are known
constexpr int64_t kMostCells = 4'000'000;
constexpr int64_t kMostBytes = 64 << 20;
// A search looks at up to so many cells, and takes so many rows for each column that it finds.
constexpr int64_t kMostSearchedCells = 200'000'000;
constexpr int64_t kRowsOfALateColumn = 2000;
// Lines that name their own columns are always searched, so to keep that cheap most are passed
// over.
constexpr int64_t kOpenStride = 8;

class Sampler {
 public:
  Sampler(const Sources& sources, const ReadOptions& read, Expected expected)
      : sources_(sources), read_(read), expected_(std::move(expected)) {}

  void take_starts(int64_t most_rows) {
    const size_t stride = (sources_.size() + kMostSources - 1) / kMostSources;
    const auto shares = static_cast<int64_t>(std::min(sources_.size(), kMostSources));
    for (size_t i = 0, next = 0; i < sources_.size(); ++i, poll_()) {
      RowReader reader(sources_[i], read_, expected_);
      if (reader.columns().empty()) continue;
      const size_t known = sample_.columns.size();
      if (known == 0) learn_layout(reader, sources_[i]);
      place_columns(reader);
      if (sample_.is_criteo) most_rows = std::min(most_rows, kCriteoRows);
      const int64_t rows = std::min(most_rows, kMostCells / std::ssize(sample_.columns));
      const bool is_due = i >= next || sample_.columns.size() > known;
      if (is_due) take_start(reader, std::max<int64_t>(rows / shares, 1), kMostBytes / shares);
      sample_.has_all_rows &= is_due;
      if (i >= next && sample_.rows() > 0) next = i + stride;
      if (is_due ? reader.rows() > 0 : reader.skip()) note_lacking_columns();
    }
    if (sample_.rows() == 0 && !first_fault_.empty()) throw Error(first_fault_);
  }

  void search() {
    for (size_t place = 0; place < sample_.columns.size(); ++place) {
      const Cells& cells = sample_.columns[place].cells;
      wanted_[place] = std::ranges::all_of(cells, &Cell::is_empty) ? kRowsOfALateColumn : 0;
    }
    for (const Source& source : sources_) {
      if (!is_open_ && std::ranges::all_of(wanted_, [](int64_t rows) { return rows == 0; })) return;
      if (source.is_pipe) {
        sample_.has_all_columns = false;
      } else if (!source.is_table() || fills_a_column(source)) {
        search(source);
      }
    }
  }

  Sample finish() {
    sample_.starts_a_stream = sources_[0].starts_a_stream;
    for (SampleColumn& column : sample_.columns) column.cells.resize(sample_.rows());
    for (const Partition& partition : sources_[0].partitions) {
      const auto has_it = [&](const Source& source) {
        return std::ranges::any_of(source.partitions, [&](const Partition& each) {
          return each.column == partition.column && each.value == partition.value;
        });
      };
      const auto place = sample_.index.find(partition.column);
      if (!place || *place < std::ssize(sample_.fields)) continue;
      sample_.columns[*place].is_one_folder = std::ranges::all_of(sources_, has_it);
    }
    return std::move(sample_);
  }

  [[nodiscard]] bool has_all_rows() const { return sample_.has_all_rows; }

 private:
  void learn_layout(const RowReader& reader, const Source& source) {
    sample_.format = reader.format();
    sample_.fields = reader.own_columns();
    sample_.dialect = reader.dialect();
    sample_.is_criteo = has_criteo_features(sample_.fields);
    expected_.columns = sample_.fields;
    if (!source.is_table()) expected_.dialect = sample_.dialect;
  }

  // Twins in the first source stay apart, so that they can be refused if they are used.
  void place_columns(const RowReader& reader) {
    const bool is_first = sample_.columns.empty();
    is_open_ |= reader.is_open();
    places_.clear();
    for (const std::string& name : reader.columns()) {
      const size_t own = places_.size();
      const bool is_in_place = own < sample_.columns.size() && sample_.columns[own].name == name;
      std::optional<int> place;
      if (!is_first) place = is_in_place ? own : sample_.index.find(name);
      places_.push_back(place.value_or(sample_.columns.size()));
      if (place) continue;
      sample_.index.add(name);
      sample_.columns.push_back({.name = name, .is_optional = has_seen_a_source_});
      wanted_.push_back(kRowsOfALateColumn);
    }
  }

  void note_lacking_columns() {
    const std::set<int> present(places_.begin(), places_.end());
    for (int place = 0; place < std::ssize(sample_.columns); ++place) {
      sample_.columns[place].is_optional |= !present.contains(place);
    }
    has_seen_a_source_ = true;
  }

  // False at the end. A bad line leaves no cells.
  bool read_row(RowReader& reader) {
    poll_();
    try {
      if (!reader.next(cells_)) return false;
    } catch (const BadLine& error) {
      if (first_fault_.empty()) first_fault_ = error.what();
      cells_ = {};
    }
    if (reader.columns().size() != places_.size()) place_columns(reader);
    return true;
  }

  void keep_row(const RowReader& reader) {
    for (size_t i = 0; i < cells_.size(); ++i) {
      Cells& column = sample_.columns[places_[i]].cells;
      column.resize(sample_.rows());
      column.push_back(sample_.arena->keep(cells_[i]));
    }
    sample_.decimals.push_back(reader.dialect().decimal);
  }

  void take_start(RowReader& reader, int64_t rows, int64_t bytes) {
    const size_t most_bytes = sample_.arena->bytes() + bytes;
    while (reader.rows() < rows && sample_.arena->bytes() < most_bytes) {
      if (!read_row(reader)) return;
      if (!cells_.empty()) keep_row(reader);
    }
    sample_.has_all_rows = false;
  }

  [[nodiscard]] int64_t searched_rows(size_t columns) const {
    return kMostSearchedCells / std::ssize(sources_) / static_cast<int64_t>(columns);
  }

  // A table can be asked that without decoding its other columns.
  bool fills_a_column(const Source& source) {
    Source narrow = source;
    narrow.partitions.clear();
    std::erase_if(narrow.table_columns, [&](const std::string& name) {
      return wanted_[sample_.index.find(name).value_or(0)] == 0;
    });
    if (narrow.table_columns.empty()) return false;
    RowReader reader(narrow, read_, expected_);
    while (reader.next(cells_)) {
      if (!std::ranges::all_of(cells_, &Cell::is_empty)) return true;
      if (reader.rows() > searched_rows(cells_.size())) return !(sample_.has_all_columns = false);
    }
    return false;
  }

  void search(const Source& source) {
    RowReader reader(source, read_, expected_);
    if (reader.columns().empty()) return;
    place_columns(reader);
    const int64_t stride = reader.is_open() ? kOpenStride : 1;
    while (read_row(reader)) {
      bool is_wanted = false;
      for (size_t i = 0; i < cells_.size(); ++i) {
        int64_t& wanted = wanted_[places_[i]];
        if (wanted == 0 || cells_[i].is_empty()) continue;
        is_wanted = true;
        --wanted;
      }
      if (is_wanted && sample_.arena->bytes() < 2 * kMostBytes) keep_row(reader);
      if (is_wanted && !is_open_ && std::ranges::max(wanted_) == 0) return;
      if (reader.rows() > searched_rows(places_.size()) * stride) {
        sample_.has_all_columns = false;
        return;
      }
      // By chance, so that rows of one kind cannot fall between the strides.
      while (!is_wanted && mix_bits(reader.rows()) % stride != 0 && reader.skip()) {
      }
    }
  }

  const Sources& sources_;
  const ReadOptions& read_;
  Expected expected_;
  Sample sample_;
  InterruptPoll poll_;
  std::string first_fault_;
  bool is_open_ = false;
  bool has_seen_a_source_ = false;
  std::vector<int> places_;      // in the sample, of the columns of the source that is being read
  std::vector<int64_t> wanted_;  // the rows that a search has yet to find for each column
  std::span<const Cell> cells_;
};

}  // namespace

Names Sample::names() const {
  Names names;
  for (const SampleColumn& column : columns) names.push_back(column.name);
  return names;
}

Sample take_sample(const Sources& sources, const ReadOptions& read, Expected expected,
                   int64_t most_rows, bool searches) {
  check(read);
  if (sources.empty()) fail("no data files were given");
  Sampler sampler(sources, read, std::move(expected));
  sampler.take_starts(most_rows);
  if (searches && !sampler.has_all_rows()) sampler.search();
  return sampler.finish();
}

}  // namespace cleave::data
