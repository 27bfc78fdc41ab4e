#include "engine/endpoint/replies.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace cleave::endpoint {
namespace {

using Json = nlohmann::json;

std::string dumped(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Each with the fewest digits that give the same float32, and with a comma after it.
void append_numbers(std::span<const float> numbers, std::string& text) {
  for (const float number : numbers) {
    if (std::isfinite(number)) {
      fmt::format_to(std::back_inserter(text), "{},", number);
    } else {
      text += "null,";
    }
  }
}

void end_array(std::string& text) {
  if (text.back() == ',') text.pop_back();
  text += ']';
}

size_t outputs_of(const data::Column& label) {
  return label.task == data::Task::kMulticlass ? label.classes.size() : 1;
}

void append_likeliest(std::span<const float> row, const std::vector<data::Column>& labels,
                      std::string& text) {
  for (const data::Column& label : labels) {
    const std::span<const float> own = row.first(outputs_of(label));
    row = row.subspan(own.size());
    if (own.size() == 1) {
      append_numbers(own, text);
    } else {
      text += json_string(label.classes[std::ranges::max_element(own) - own.begin()]) + ',';
    }
  }
}

void describe(pb::Tensor& tensor, const std::string& name, const char* datatype,
              std::initializer_list<int64_t> shape) {
  tensor.set_name(name);
  tensor.set_datatype(datatype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
}

template <typename Repeated>
Json array_of(const Repeated& values) {
  Json array = Json::array();
  for (const auto& value : values) {
    if constexpr (std::is_same_v<decltype(value), const pb::Tensor&>) {
      array.push_back({{"name", value.name()},
                       {"datatype", value.datatype()},
                       {"shape", array_of(value.shape())}});
    } else {
      array.push_back(value);
    }
  }
  return array;
}

}  // namespace

std::string plain_reply(const Scores& scores, const std::vector<data::Column>& labels,
                        bool wants_probabilities) {
  const std::span<const float> values = scores.values.read<float>();
  const size_t width = scores.values.shape()[1];
  size_t outputs = 0;
  for (const data::Column& label : labels) outputs += outputs_of(label);
  const bool names_classes = !wants_probabilities && outputs == width;
  const bool as_lists = (names_classes ? labels.size() : width) > 1;
  std::string text = R"({"predictions":[)";
  for (size_t first = 0; first < values.size(); first += width) {
    if (as_lists) text += '[';
    if (names_classes) {
      append_likeliest(values.subspan(first, width), labels, text);
    } else {
      append_numbers(values.subspan(first, width), text);
    }
    if (!as_lists) continue;
    end_array(text);
    text += ',';
  }
  end_array(text);
  if (labels.size() > 1) {
    text += R"(,"labels":[)";
    for (const data::Column& label : labels) text += json_string(label.name) + ',';
    end_array(text);
  }
  return text += fmt::format(",\"step\":{}}}\n", scores.step);
}

std::string infer_json_reply(const Scores& scores, const Request& request) {
  std::string text =
      fmt::format(R"({{"model_name":{},"model_version":"{}",{}"parameters":{{"step":{}}},)"
                  R"("outputs":[{{"name":"{}","datatype":"FP32","shape":[{},{}],)",
                  json_string(request.model), scores.step,
                  request.id.empty() ? "" : fmt::format(R"("id":{},)", json_string(request.id)),
                  scores.step, kOutputName, scores.values.shape()[0], scores.values.shape()[1]);
  if (request.wants_binary) {
    text += fmt::format(R"("parameters":{{"binary_data_size":{}}})", bytes_of(scores).size());
  } else {
    text += R"("data":[)";
    append_numbers(scores.values.read<float>(), text);
    end_array(text);
  }
  return text += "}]}";
}

std::string infer_message_reply(const Scores& scores, const Request& request) {
  pb::InferResponse reply;
  reply.set_model_name(request.model);
  reply.set_model_version(std::to_string(scores.step));
  reply.set_id(request.id);
  pb::InferResponse::Parameter& step = *reply.add_parameters();
  step.set_key("step");
  step.mutable_value()->set_integer(scores.step);
  describe(*reply.add_outputs(), kOutputName, "FP32",
           {scores.values.shape()[0], scores.values.shape()[1]});
  reply.add_raw_outputs(std::string(bytes_of(scores)));
  return reply.SerializeAsString();
}

std::string_view bytes_of(const Scores& scores) {
  const std::span<const std::byte> bytes = scores.values.bytes();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

pb::ServerMetadata server_metadata() {
  pb::ServerMetadata server;
  server.set_name("cleave");
  server.set_version(CLEAVE_VERSION);
  server.add_extensions("binary_tensor_data");
  return server;
}

pb::ModelMetadata model_metadata(const std::string& name, int64_t step,
                                 const data::RowFormat& format, int64_t outputs) {
  constexpr int64_t kAny = -1;
  pb::ModelMetadata model;
  model.set_name(name);
  model.add_versions(std::to_string(step));
  model.set_platform("cleave");
  for (const data::Column* column : format.columns()) {
    const bool is_numeric = column->role == data::ColumnRole::kNumeric;
    const bool is_single = is_numeric || column->role == data::ColumnRole::kCategorical;
    describe(*model.add_inputs(), column->name, is_numeric ? "FP64" : "BYTES",
             {kAny, is_single ? column->width : kAny});
  }
  describe(*model.add_outputs(), kOutputName, "FP32", {kAny, outputs});
  return model;
}

std::string to_json(const pb::ServerMetadata& server) {
  return dumped({{"name", server.name()},
                 {"version", server.version()},
                 {"extensions", array_of(server.extensions())}});
}

std::string to_json(const pb::ModelMetadata& model) {
  return dumped({{"name", model.name()},
                 {"versions", array_of(model.versions())},
                 {"platform", model.platform()},
                 {"inputs", array_of(model.inputs())},
                 {"outputs", array_of(model.outputs())}});
}

std::string json_string(std::string_view text) { return dumped(Json(text)); }

}  // namespace cleave::endpoint
