#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/endpoint/inference.pb.h"
#include "engine/endpoint/requests.h"

// From predictions and descriptions to the bytes of a reply.
namespace cleave::endpoint {

struct Scores {
  Tensor values;  // a matrix, with a row for each of the request's
  int64_t step = 0;
};

// As `cleave predict --json` prints them, with the step. `labels` are the schema's.
std::string plain_reply(const Scores& scores, const std::vector<data::Column>& labels,
                        bool wants_probabilities);
// If the request wants them as binary, the values are left to follow it.
std::string infer_json_reply(const Scores& scores, const Request& request);
std::string infer_message_reply(const Scores& scores, const Request& request);
std::string_view bytes_of(const Scores& scores);

pb::ServerMetadata server_metadata();
pb::ModelMetadata model_metadata(const std::string& name, int64_t step,
                                 const data::RowFormat& format, int64_t outputs);
std::string to_json(const pb::ServerMetadata& server);
std::string to_json(const pb::ModelMetadata& model);

// In quotes. Bytes that are not UTF-8 are replaced.
std::string json_string(std::string_view text);

}  // namespace cleave::endpoint
