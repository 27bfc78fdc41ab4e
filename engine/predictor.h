#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/data/schema.h"
#include "engine/serve/served_model.h"
#include "formats/cell.h"
#include "framework/ir/program.h"
#include "framework/runtime/value.h"

namespace cleave {

namespace data {
class RowFormat;
}
class RunFolder;

// A column's value in a row, as a file would have it. It points into the text that it is given.
struct NamedCell {
  NamedCell(std::string_view column, const data::Cell& cell) : column(column), cell(cell) {}
  NamedCell(std::string_view column, std::string_view text)
      : NamedCell(column, data::Cell::of_bytes(text)) {}
  NamedCell(std::string_view column, float number)
      : NamedCell(column, data::Cell::of_float(number)) {}
  NamedCell(std::string_view column, double number)
      : NamedCell(column, data::Cell::of_double(number)) {}
  template <std::integral T>
  NamedCell(std::string_view column, T number)
      : NamedCell(column, std::same_as<T, bool>     ? data::Cell::of_bool(number != 0)
                          : std::signed_integral<T> ? data::Cell::of_integer(number)
                                                    : data::Cell::of_unsigned(number)) {}

  std::string_view column;
  data::Cell cell;
};

using RawRow = std::vector<NamedCell>;

// Serves a checkpoint from this process's memory. It holds one copy of the parameters and tables
// that the fetched values need, and no optimizer state. Any number of threads can predict at once.
class Predictor {
 public:
  // A folder as for Checkpoint or that of `cleave train --out`, and values of the forward pass. A
  // large batch is shared by up to `threads` threads, of which the caller's is one. Raw rows are
  // read by `schema`, or else by the run's.
  Predictor(const std::filesystem::path& checkpoint, Names fetch, int threads = 1,
            const PredictorMemory& memory = {}, std::optional<data::Schema> schema = {});
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;
  ~Predictor();

  // What is left of the program that was trained. It has all the inputs.
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] int64_t step() const;
  // The folder of the saves.
  [[nodiscard]] const std::filesystem::path& checkpoint() const { return checkpoint_; }
  // Throws if there is no schema.
  [[nodiscard]] const data::RowFormat& row_format() const;

  // What Trainer::predict gives. Needs only the inputs that it uses.
  [[nodiscard]] Feed predict(const Feed& feed) const;
  // The same, with the step of the save that gave it.
  [[nodiscard]] ServedModel::Answer answer(const Feed& feed) const;
  // Of raw rows, which are read as in training. A row that lacks a column has it from `shared`, or
  // else it is missing. An error names the row, from 1, and the column.
  //
  //   predictor.predict_rows({{{"item", "i1"}}, {{"item", "i2"}}}, {{"user", 7}, {"age", 31.5}});
  [[nodiscard]] Feed predict_rows(const std::vector<RawRow>& rows, const RawRow& shared = {}) const;
  // Moves to the newest save, and returns its step. Other threads can predict meanwhile. If it
  // throws, the old save goes on serving.
  int64_t refresh();
  // False once it has lost the pservers that hold its tables.
  [[nodiscard]] bool is_whole() const;

 private:
  std::unique_ptr<const RunFolder> run_;  // if it was opened on one
  std::filesystem::path checkpoint_;
  std::unique_ptr<ServedModel> model_;
  std::unique_ptr<const data::RowFormat> row_format_;
};

}  // namespace cleave
