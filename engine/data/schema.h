#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/moment.h"
#include "formats/read_options.h"
#include "formats/source.h"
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
  kTextList,    // the same for the entries of a list, with a zero byte after each
};

enum class Task : uint8_t { kBinary, kMulticlass, kRegression };

std::string_view to_string(Task task);
std::string_view to_string(ColumnRole role);

inline bool holds_categories(ColumnRole role) {
  return role == ColumnRole::kCategorical || role == ColumnRole::kList;
}

// What is taken from a cell.
enum class Part : uint8_t {
  kWhole,
  kHour,
  kWeekday,
  kKeys,
  kWeights,
  kKnown,  // 1 if a label is there, and otherwise 0
  kOrder,  // an integer that rises with a time or a number
};

// Saved schemas tell a key by these words, so they never change.
inline constexpr const char* kKeyReason = "no value repeats";

// A column of the files, and how its cells become values. A schema can use a column in several
// ways.
struct Column {
  std::string name;
  ColumnRole role = ColumnRole::kIgnored;
  Part part = Part::kWhole;
  std::string reason;   // why it is ignored, unless the user said so
  bool is_key = false;  // it is ignored for kKeyReason, which more data does not change

  bool is_optional = false;  // a file may lack it
  bool has_gaps = false;     // a line that names its own columns may lack it
  bool is_required = false;  // as a label or a weight is: a missing number is a bad line
  // A category that describes a sample, but is not its user or its item.
  bool is_context = false;
  bool is_of_version_1 = false;

  // A category is hashed with this column's name, or is an id already if this is empty.
  std::string hashed_as;
  TimeFormat time_format = TimeFormat::kUsual;
  std::string list_separators = " ";   // the first that a cell has counts
  std::string padding;                 // the entry that is dropped from both ends of a list
  bool keeps_missing_entries = false;  // so that it stays in step with another list

  // A number x becomes ((log ? sign(x) ln(1 + |x|) : x) - center) / spread, within ±limit. A
  // missing one is 0. A label or a weight is fed as it is: its center and spread are for the model,
  // and one beyond the limit is a bad line.
  bool log = false;
  double center = 0;
  double spread = 1;
  double limit = std::numeric_limits<double>::infinity();
  int width = 1;  // numbers in each cell

  Task task = Task::kRegression;  // of a label
  Names classes;                  // a label becomes its place here
  int label_number = 0;           // from 1 for one of several labels, which a sample may lack
  Names weighs;                   // the labels that a weight is for, unless that is all

  // The name with its part, as in "when.hour".
  [[nodiscard]] std::string title() const;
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
  ReadOptions read;
  Names fields;     // the first file's own columns, which name those of a file with no header
  Dialect dialect;  // of the first file
  int version = 2;

  // For files that are laid out differently from the first.
  void read_with(const ReadOptions& options);

  [[nodiscard]] std::vector<Column> with_role(ColumnRole role) const;
  // In the order in which they were named.
  [[nodiscard]] std::vector<Column> labels() const;
  // The same schema with only this label, and its weight.
  [[nodiscard]] Schema with_label(const std::string& name) const;
  // "ids", "dense", one named after each list and, if labelled, "label" and "weight". Each of
  // several labels has "label.NAME", "label.NAME.known" and "weight.NAME" instead.
  [[nodiscard]] std::vector<Input> inputs(bool labelled = true) const;
  // A list's own name, unless a model has a use for that: then it is "list.NAME". For a label, the
  // NAME of its inputs.
  [[nodiscard]] std::string input_name(const Column& column) const;
  // An input of these columns, which all have one role, with the type that suits it.
  static Input input(std::string name, std::vector<Column> parts);
  // "ids.group": the ids of any column of the files, for a group AUC.
  static Input group_input(const std::string& column);

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::string to_json() const { return to_json(columns); }
  // With these in the place of its own columns.
  [[nodiscard]] std::string to_json(const std::vector<Column>& listed) const;
  static Schema from_json(std::string_view text);
};

// What the user says about the columns, by name or by place from 1. The rest is inferred.
struct Roles {
  std::string label;
  Names more_labels;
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
  std::map<std::string, std::string> scaling_of;  // some columns or inputs, in the place of that
  // For some labels, in the place of `task`, `classes` and `weight`.
  std::map<std::string, std::string> task_of;
  std::map<std::string, Names> classes_of;
  std::map<std::string, std::string> weight_of;

  [[nodiscard]] Names labels() const;
};

// Looks at the columns of all sources, and at up to 200,000 samples from the starts of some.
Schema infer_schema(const Sources& sources, Roles roles = {}, const ReadOptions& read = {});
// The same schema, and after its own the columns that only these sources have.
Schema grow_schema(Schema schema, const Sources& sources, Roles roles = {});

// For each of a program's inputs, its columns.
using InputColumns = std::map<std::string, Names>;

struct Selection {
  Schema schema;
  std::vector<Input> inputs;
};

// The columns take their roles from the program's inputs: float32 is numbers, int64 is categories
// and ragged is a list. With no program, they are inferred. The input "label" is the label. Numbers
// are not scaled unless `roles` asks for it, and then not those that the program uses as labels or
// weights. With `is_final` false, the batches are changed on their way to the program, so it need
// not have all these inputs, nor these shapes.
Selection select_columns(const Sources& sources, const InputColumns& inputs, const Program* program,
                         Roles roles = {}, const ReadOptions& read = {}, bool is_final = true);

// Throws unless the batch of `read` that had these gaps is one of `wanted` too, in the named
// inputs.
void check_read_alike(const std::vector<Input>& read, const std::vector<Input>& wanted,
                      const Names& names, const Names& gaps);

// The inputs that the program has, with its types. Throws if the columns cannot fill one.
std::vector<Input> fit_to(const Program& program, const std::vector<Input>& inputs);

}  // namespace cleave::data
