// Any request, in the form that its first byte picks, is refused as the client's fault or gives a
// sound batch within the limits.

#include <cmath>

#include "engine/endpoint/refusal.h"
#include "engine/endpoint/requests.h"
#include "framework/ir/program.h"
#include "fuzz/fuzzer.h"

namespace cleave::endpoint {
namespace {

constexpr RequestLimits kLimits{.bytes = 4096, .rows = 40};

// A column of each kind.
data::Schema fuzzed_schema() {
  using data::ColumnRole, data::Part;
  return {.columns = {
              {.name = "click", .role = ColumnRole::kLabel},
              {.name = "note"},
              {.name = "user", .role = ColumnRole::kCategorical, .hashed_as = "user"},
              {.name = "when", .role = ColumnRole::kCategorical, .part = Part::kHour},
              {.name = "shop.id",
               .role = ColumnRole::kCategorical,
               .is_optional = true,
               .hashed_as = "shop.id"},
              {.name = "price", .role = ColumnRole::kNumeric, .log = true, .limit = 5},
              {.name = "place", .role = ColumnRole::kNumeric, .width = 2},
              {.name = "seen", .role = ColumnRole::kList, .hashed_as = "seen", .padding = "0"},
              {.name = "cart.id", .role = ColumnRole::kList},
              {.name = "tags", .role = ColumnRole::kList, .part = Part::kKeys, .hashed_as = "tags"},
              {.name = "tags", .role = ColumnRole::kNumberList, .part = Part::kWeights},
          }};
}

Program program_for(const std::vector<data::Input>& inputs) {
  Program program;
  for (const data::Input& input : inputs)
    program.add_var({.name = input.name, .role = Role::kInput, .type = input.type});
  return program;
}

Request parse(char form, std::string_view bytes, const data::RowFormat& format) {
  if (form % 3 == 0) return parse_plain(bytes, format, kLimits);
  if (form % 3 == 2) return parse_infer_message(bytes, format, kLimits);
  // Binary tensors begin after the first line.
  const size_t end = bytes.find('\n');
  return parse_infer_json(bytes, end == data::kNone ? std::nullopt : std::optional(end + 1), format,
                          kLimits);
}

void check_batch(const Feed& batch, const std::vector<data::Input>& inputs) {
  const int64_t rows = batch.begin()->second.samples();
  require(rows <= kLimits.rows, "the rows are within the limit");
  for (const data::Input& input : inputs) {
    const Value& value = batch.at(input.name);
    require(accepts([&] { check_value(value, input.type); }), "a value has its input's type");
    require(value.samples() == rows, "all inputs have the same rows");
    if (input.type.dtype != DType::kFloat32) continue;
    for (const float x : value.data.read<float>()) require(std::isfinite(x), "numbers are finite");
  }
}

void fuzz_request(std::string_view text) {
  static const std::vector<data::Input> inputs = fuzzed_schema().inputs(false);
  static const data::RowFormat format(fuzzed_schema(), program_for(inputs));
  accepts([&] {
    try {
      check_batch(parse(text[0] & 0x7F, text.substr(1), format).batch, inputs);
    } catch (const std::exception&) {
      require(current_refusal().status < Status::kFailed, "a refusal is a 4xx");
      throw;
    }
  });
}

}  // namespace
}  // namespace cleave::endpoint

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) cleave::endpoint::fuzz_request(cleave::as_text(data, size));
  return 0;
}
