#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/read_options.h"
#include "engine/data/source.h"
#include "framework/ir/program.h"

namespace cleave::data {

enum class ColumnRole : uint8_t {
  kIgnored,
  kLabel,
  kWeight,
  kNumeric,
  kCategorical,
  kList,        // of categories
  kNumberList,  // such as the weights of a list's entries
  kText,        // the cell's bytes, as a ragged value
};

enum class Task : uint8_t { kBinary, kMulticlass, kRegression };

std::string_view to_string(Task task);

// A column of the files, and how its cells become values.
struct Column {
  std::string name;
  ColumnRole role = ColumnRole::kIgnored;
  std::string reason;  // why it is ignored, unless the user said so

  // A category is hashed with this column's name, or is an id already if this is empty.
  std::string hashed_as;
  char list_separator = ' ';

  // A number x becomes ((log ? sign(x) ln(1 + |x|) : x) - center) / spread. A missing one is 0.
  // A label is fed as it is: its center and spread are for the model.
  bool log = false;
  double center = 0;
  double spread = 1;
  int width = 1;  // numbers in each cell
};

// An input of a program, and the columns that fill it from left to right.
struct Input {
  std::string name;
  std::vector<Column> columns;
  Type type;
};

// Everything needed to read a new file as the training data was read.
struct Schema {
  std::vector<Column> columns;  // all of them, in the order of the first file
  Task task = Task::kRegression;
  Names classes;  // a label becomes its place here
  ReadOptions read;

  // For files that are laid out differently from the first.
  void read_with(const ReadOptions& options);

  [[nodiscard]] Names names() const;
  [[nodiscard]] std::vector<Column> with_role(ColumnRole role) const;
  // "ids", "dense", one named after each list and, if labelled, "label" and "weight".
  [[nodiscard]] std::vector<Input> inputs(bool labelled = true) const;
  // An input of these columns, which all have one role, with the type that suits it.
  [[nodiscard]] Input input(std::string name, std::vector<Column> parts) const;

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::string to_json() const;
  static Schema from_json(std::string_view text);
};

// What the user says about the columns, by name or by place from 1. The rest is inferred.
struct Roles {
  std::string label;
  bool needs_label = true;  // if not, data in which none is found has none
  std::string weight;
  Names categorical;
  Names numeric;
  Names lists;
  Names ids;                  // integers that are used as they are
  std::vector<Names> shared;  // each group is hashed as its first column
  Names ignore;
  std::string task;     // binary, multiclass or regression
  Names classes;        // for a binary task, the negative and then the positive
  std::string scaling;  // auto, standard, log or none
};

// Looks at up to 200,000 samples from the starts of up to 16 of the sources.
Schema infer_schema(const Sources& sources, const Roles& roles = {}, const ReadOptions& read = {});

// For each of a program's inputs, its columns.
using InputColumns = std::map<std::string, Names>;

struct Selection {
  Schema schema;
  std::vector<Input> inputs;
};

// The columns take their roles from the program's inputs: float32 is numbers, int64 is categories
// and ragged is a list. With no program, they are inferred. The input "label" is the label. Numbers
// are not scaled unless `roles` asks for it.
Selection select_columns(const Sources& sources, const InputColumns& inputs, const Program* program,
                         Roles roles = {}, const ReadOptions& read = {});

// The inputs that the program has, with its types. Throws if the columns cannot fill one.
std::vector<Input> fit_to(const Program& program, const std::vector<Input>& inputs);

}  // namespace cleave::data
