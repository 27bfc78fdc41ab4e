#include "engine/endpoint/requests.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <simdjson.h>

#include <algorithm>

#include "engine/endpoint/inference.pb.h"
#include "engine/endpoint/refusal.h"
#include "engine/endpoint/tensors.h"

namespace cleave::endpoint {
namespace {

namespace dom = simdjson::dom;
using data::Cell;
using data::reject;
using data::shown;

template <typename T>
constexpr std::string_view kJsonName = std::is_same_v<T, dom::object>        ? "an object"
                                       : std::is_same_v<T, dom::array>       ? "an array"
                                       : std::is_same_v<T, std::string_view> ? "a string"
                                       : std::is_same_v<T, bool>             ? "true or false"
                                                                             : "a whole number";

// Nothing if it is not there, or null.
template <typename T>
std::optional<T> optional_field(dom::object object, std::string_view key) {
  dom::element element;
  if (object[key].get(element) != simdjson::SUCCESS || element.is_null()) return std::nullopt;
  T value{};
  if (element.get(value) != simdjson::SUCCESS) reject("\"{}\" must be {}", key, kJsonName<T>);
  return value;
}

template <typename T>
T required_field(dom::object object, std::string_view key, std::string_view owner) {
  const std::optional<T> value = optional_field<T>(object, key);
  if (!value) reject("{} lacks \"{}\", which is {}", owner, key, kJsonName<T>);
  return *value;
}

template <typename T>
std::optional<T> parameter_of(dom::object object, std::string_view key) {
  const auto parameters = optional_field<dom::object>(object, "parameters");
  return parameters ? optional_field<T>(*parameters, key) : std::nullopt;
}

dom::object object_in(dom::element entry, std::string_view what, size_t number) {
  if (!entry.is_object()) reject("{} {} is not an object", what, number);
  return entry.get_object().value_unsafe();
}

void check_output(std::string_view name) {
  if (name != kOutputName) reject("the only output is '{}', and not {}", kOutputName, shown(name));
}

// The answer repeats it, and waits for the client outside the limit of requests.
std::string checked_id(std::string_view id) {
  constexpr size_t kMostBytes = 1024;
  if (id.size() > kMostBytes) reject("the request's id has more than {} bytes", kMostBytes);
  return std::string(id);
}

int64_t values_within(dom::element value) {
  int64_t count = 0;
  if (value.is_array()) {
    for (const dom::element each : dom::array(value)) count += 1 + values_within(each);
  } else if (value.is_object()) {
    for (const auto field : dom::object(value)) count += 1 + values_within(field.value);
  }
  return count;
}

dom::object root_of(std::string_view json, const RequestLimits& limits) {
  const dom::object root = data::parse_json_object(json, kMostLevels);
  // A value takes two bytes or more, so most requests need no count.
  if (std::ssize(json) / 2 > limits.elements()) {
    int64_t count = 0;
    for (const auto field : root) count += 1 + values_within(field.value);
    limits.check_elements(count);
  }
  return root;
}

// Gives each field's number, and its bytes if it has a length. Faults are left to the parser.
template <typename Visit>
void visit_fields(std::string_view message, const Visit& visit) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(
      reinterpret_cast<const uint8_t*>(std::to_address(message.begin())),
      static_cast<int>(message.size()));
  while (const uint32_t tag = input.ReadTag()) {
    std::string_view bytes;
    if (Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED) {
      int size = 0;
      if (!input.ReadVarintSizeAsInt(&size) || !input.Skip(size)) return;
      bytes = message.substr(input.CurrentPosition() - size, size);
    } else if (!Wire::SkipField(&input, tag)) {
      return;
    }
    visit(Wire::GetTagFieldNumber(tag), bytes);
  }
}

// At least one, as a field that is not packed has.
int64_t varints_in(std::string_view bytes) {
  constexpr uint8_t kGoesOn = 0x80;
  return std::max<int64_t>(
      1, std::ranges::count_if(bytes, [](uint8_t byte) { return byte < kGoesOn; }));
}

int64_t elements_in_contents(std::string_view contents) {
  int64_t count = 0;
  visit_fields(contents, [&](int number, std::string_view bytes) {
    if (number == pb::Contents::kTextsFieldNumber) {
      ++count;
    } else if (number == pb::Contents::kFloatsFieldNumber) {
      count += std::max<int64_t>(1, bytes.size() / sizeof(float));
    } else if (number == pb::Contents::kDoublesFieldNumber) {
      count += std::max<int64_t>(1, bytes.size() / sizeof(double));
    } else {
      count += varints_in(bytes);
    }
  });
  return count;
}

// Before it is parsed, which makes an object of a hundred bytes from a field of two.
void check_counts(std::string_view message, const RequestLimits& limits) {
  constexpr int64_t kMostFields = 100'000;
  int64_t fields = 0;
  int64_t elements = 0;
  visit_fields(message, [&](int number, std::string_view input) {
    if (++fields > kMostFields) {
      refuse(Status::kTooLarge, "the request has more than {} inputs, outputs and other fields",
             kMostFields);
    }
    if (number != pb::InferRequest::kInputsFieldNumber) return;
    visit_fields(input, [&](int part, std::string_view bytes) {
      if (part == pb::Tensor::kShapeFieldNumber) elements += varints_in(bytes);
      if (part == pb::Tensor::kContentsFieldNumber) elements += elements_in_contents(bytes);
    });
  });
  limits.check_elements(elements);
}

// They may be flat, or nested as the shape is.
void add_elements(dom::array elements, InputTensor& tensor, data::Arena& arena) {
  const bool is_float = tensor.datatype == "FP32";
  for (const dom::element each : elements) {
    if (each.is_array()) {
      add_elements(each.get_array().value_unsafe(), tensor, arena);
    } else if (each.is_object()) {
      reject("input {} has an object among its elements", shown(tensor.name));
    } else if (is_float && each.is_number()) {  // so that it means what its binary form does
      tensor.elements.push_back(
          Cell::of_float(static_cast<float>(each.get_double().value_unsafe())));
    } else {
      tensor.elements.push_back(data::json_cell(each, arena));
    }
  }
}

// Takes its bytes from the start of `binary`.
InputTensor tensor_of_json(dom::object input, std::string_view& binary, data::Arena& arena,
                           int64_t earlier, const RequestLimits& limits) {
  InputTensor tensor{.name = required_field<std::string_view>(input, "name", "an input")};
  const std::string owner = "input " + shown(tensor.name);
  tensor.datatype = required_field<std::string_view>(input, "datatype", owner);
  tensor.check_kind();
  for (const dom::element length : required_field<dom::array>(input, "shape", owner)) {
    if (!length.is_int64()) reject("the shape of {} must be whole numbers", owner);
    tensor.shape.push_back(length.get_int64().value_unsafe());
  }
  if (const auto size = parameter_of<uint64_t>(input, "binary_data_size")) {
    if (*size > binary.size()) {
      reject("{} has {} bytes of binary data, but {} are left", owner, *size, binary.size());
    }
    tensor.read_binary(binary.substr(0, *size), earlier, limits);
    binary.remove_prefix(*size);
  } else {
    const auto elements = required_field<dom::array>(input, "data", owner);
    tensor.elements.reserve(elements.size());
    add_elements(elements, tensor, arena);
  }
  return tensor;
}

void add_contents(const pb::Contents& contents, data::Cells& elements) {
  const auto add = [&](const auto& values, auto make) {
    for (const auto& value : values) elements.push_back(make(value));
  };
  add(contents.bools(), Cell::of_bool);
  add(contents.ints(), Cell::of_integer);
  add(contents.longs(), Cell::of_integer);
  add(contents.unsigned_ints(), Cell::of_unsigned);
  add(contents.unsigned_longs(), Cell::of_unsigned);
  add(contents.floats(), Cell::of_float);
  add(contents.doubles(), Cell::of_double);
  add(contents.texts(), Cell::of_bytes);
}

}  // namespace

void RequestLimits::check_rows(int64_t count) const {
  if (count > rows) {
    refuse(Status::kTooLarge, "the request has {} rows, and the limit is {} (--max-rows)", count,
           rows);
  }
}

int64_t RequestLimits::elements() const {
  constexpr int64_t kLeast = 1 << 16;
  return std::max(bytes / 8, kLeast);
}

void RequestLimits::check_elements(int64_t count) const {
  if (count > elements()) {
    refuse(Status::kTooLarge,
           "the request has more than {} elements, the limit that --max-bytes sets", elements());
  }
}

Feed RequestLimits::batch_within(data::RawRows& raw) const {
  if (raw.size() > 1 && raw.shared_size() > bytes / raw.size()) {
    refuse(Status::kTooLarge,
           "with its shared cells in each of its {} rows, the request has more than {} bytes "
           "(--max-bytes)",
           raw.size(), bytes);
  }
  check_elements(raw.list_entries());
  return raw.batch();
}

Request parse_plain(std::string_view body, const data::RowFormat& format,
                    const RequestLimits& limits) {
  const dom::object root = root_of(body, limits);
  const auto rows = required_field<dom::array>(root, "rows", "the request");
  for (const auto [key, value] : root) {
    if (key == "rows" || key == "shared" || key == "probabilities") continue;
    reject(R"(a request has "rows", "shared" and "probabilities", but no {})", shown(key));
  }
  // An array's own count stops at 16 million.
  int64_t count = 0;
  for ([[maybe_unused]] const dom::element row : rows) ++count;
  limits.check_rows(count);
  data::RawRows raw(format);
  raw.reserve(count);
  if (const auto shared = optional_field<dom::object>(root, "shared")) {
    raw.set_json(*shared);
    raw.end_shared();
  }
  for (const dom::element row : rows) {
    raw.set_json(object_in(row, "row", raw.size() + 1));
    raw.end_row();
  }
  return {.batch = limits.batch_within(raw),
          .wants_probabilities = optional_field<bool>(root, "probabilities").value_or(false)};
}

Request parse_infer_json(std::string_view body, std::optional<size_t> json_bytes,
                         const data::RowFormat& format, const RequestLimits& limits) {
  if (json_bytes > body.size()) {
    reject("Inference-Header-Content-Length is {}, but the body has {} bytes", *json_bytes,
           body.size());
  }
  std::string_view binary = body.substr(json_bytes.value_or(body.size()));
  const dom::object root = root_of(body.substr(0, body.size() - binary.size()), limits);
  Request request{.id = checked_id(optional_field<std::string_view>(root, "id").value_or("")),
                  .wants_binary = parameter_of<bool>(root, "binary_data_output").value_or(false)};
  if (const auto outputs = optional_field<dom::array>(root, "outputs")) {
    for (size_t number = 0; const dom::element each : *outputs) {
      const dom::object output = object_in(each, "output", ++number);
      check_output(required_field<std::string_view>(output, "name", "an output"));
      request.wants_binary =
          parameter_of<bool>(output, "binary_data").value_or(request.wants_binary);
    }
  }
  data::RawRows raw(format);
  std::vector<InputTensor> tensors;
  int64_t elements = 0;
  for (const dom::element each : required_field<dom::array>(root, "inputs", "the request")) {
    tensors.push_back(tensor_of_json(object_in(each, "input", tensors.size() + 1), binary,
                                     raw.arena(), elements, limits));
    elements += std::ssize(tensors.back().elements);
  }
  if (!binary.empty()) reject("{} bytes of binary data belong to no input", binary.size());
  request.batch = batch_of_tensors(tensors, raw, limits);
  return request;
}

Request parse_infer_message(std::string_view message, const data::RowFormat& format,
                            const RequestLimits& limits) {
  check_counts(message, limits);
  pb::InferRequest asked;
  if (!asked.ParseFromArray(std::to_address(message.begin()), static_cast<int>(message.size()))) {
    reject("this is not a ModelInferRequest");
  }
  std::string id = checked_id(asked.id());
  if (!data::is_utf8(id)) reject("the request's id is not UTF-8");
  for (const auto& output : asked.outputs()) check_output(output.name());
  const bool is_raw = asked.raw_inputs_size() > 0;
  if (is_raw && asked.raw_inputs_size() != asked.inputs_size()) {
    reject("the request has {} inputs, but {} raw contents", asked.inputs_size(),
           asked.raw_inputs_size());
  }
  std::vector<InputTensor> tensors;
  int64_t elements = 0;
  for (int i = 0; i < asked.inputs_size(); ++i) {
    const pb::Tensor& input = asked.inputs(i);
    InputTensor& tensor = tensors.emplace_back(
        InputTensor{input.name(), input.datatype(), {input.shape().begin(), input.shape().end()}});
    tensor.check_kind();
    if (is_raw) tensor.read_binary(asked.raw_inputs(i), elements, limits);
    add_contents(input.contents(), tensor.elements);
    elements += std::ssize(tensor.elements);
  }
  data::RawRows raw(format);
  return {.batch = batch_of_tensors(tensors, raw, limits),
          .model = asked.model_name(),
          .version = asked.model_version(),
          .id = std::move(id)};
}

}  // namespace cleave::endpoint
