#pragma once

#include <cstdint>
#include <string>

namespace cleave::data {

// Writes made-up click logs in Criteo's layout, gzipped if the path ends in .gz. Each click is
// drawn with a probability that depends on the sample in the same way for every seed, so one file
// can test a model trained on another.
//
// Returns the AUC of those probabilities on the file, which no model can expect to beat; NaN if the
// file has only one class.
double write_click_logs(const std::string& path, int64_t rows, uint64_t seed);

}  // namespace cleave::data
