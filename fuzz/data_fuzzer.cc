// Any text, read with the options that its first byte picks, is refused or gives sound batches.

#include <array>
#include <cmath>

#include "engine/data/dataset.h"
#include "formats/category.h"
#include "formats/list.h"
#include "framework/base/hash.h"
#include "fuzz/fuzzer.h"

namespace cleave::data {
namespace {

constexpr std::array kFormats{"", "csv", "criteo", "libsvm", "libffm", "slot", "jsonl", "vw"};

int64_t checked_samples(Dataset& dataset, const std::vector<Input>& inputs, const Pass& pass) {
  int64_t samples = 0;
  dataset.start(pass);
  while (const std::optional<Feed> batch = dataset.next()) {
    const int64_t size = batch->begin()->second.samples();
    for (const Input& input : inputs) {
      const Value& value = batch->at(input.name);
      require(accepts([&] { check_value(value, input.type); }), "a value has its input's type");
      require(value.samples() == size, "all inputs have the same samples");
      if (input.type.dtype != DType::kFloat32) continue;
      for (const float x : value.data.read<float>())
        require(std::isfinite(x), "numbers are finite");
    }
    samples += size;
  }
  return samples + dataset.skipped();
}

// The parsers of one cell, which inference would let few inputs reach.
void read_cell(std::string_view text) {
  Arena arena;
  const Cell cell = Cell::of_bytes(text);
  for (const char decimal : {'.', ','}) {
    require(category_id(cell, 7, decimal) ==
                static_cast<int64_t>(hash_bytes(spelling_of(cell, decimal), 7)),
            "an id is the hash of the spelling");
  }
  for (const auto format : {TimeFormat::kUsual, TimeFormat::kMonthFirst, TimeFormat::kDayFirst,
                            TimeFormat::kDigits, TimeFormat::kShortDigits, TimeFormat::kDays}) {
    const Moment moment = moment_of(cell, format).value_or(Moment());
    require(moment.hour() >= 0 && moment.hour() < 24 && moment.weekday() < 7,
            "a time has an hour and a weekday");
  }
  const Cell map = as_map(as_list(cell, kListSeparators, arena), '.', arena);
  require(map.entries().size() % 2 == 0, "each key has a weight");
}

void read(uint8_t choice, std::string_view text) {
  const Sources sources{text_source("text", std::string(text))};
  const ReadOptions options{.format = kFormats[(choice >> 2U) % kFormats.size()],
                            .skip_bad_lines = (choice & 1U) != 0};
  const Schema schema = infer_schema(sources, {.label = (choice & 2U) != 0 ? "1" : ""}, options);
  const std::string json = schema.to_json();
  require(accepts([&] { require(Schema::from_json(json).to_json() == json, "a schema is kept"); }),
          "a saved schema loads");

  const std::vector<Input> inputs = schema.inputs((choice & 64U) == 0);
  Dataset dataset(sources, schema, inputs,
                  {.batch_size = 2, .shuffle_buffer = 3, .even_end = choice >= 128});
  const int64_t all = checked_samples(dataset, inputs, {});
  const int64_t first = checked_samples(dataset, inputs, {.rank = 0, .world_size = 2});
  const int64_t second = checked_samples(dataset, inputs, {.rank = 1, .world_size = 2});
  require(first + second == all, "each line goes to one trainer");
}

}  // namespace
}  // namespace cleave::data

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text = cleave::as_text(data, size);
  if (size == 0) return 0;
  cleave::accepts([&] { cleave::data::read_cell(text.substr(1)); });
  cleave::accepts([&] { cleave::data::read(data[0], text.substr(1)); });
  return 0;
}
