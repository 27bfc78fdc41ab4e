#pragma once

#include <string>

#include "formats/source.h"

namespace cleave::data {

// True for a FIFO, and for standard input as "-".
bool is_pipe(const std::string& path);

// Its start can be looked at any number of times, also through other sources of the same pipe, and
// is kept for the one pass that it gives.
Source pipe_source(const std::string& path);

}  // namespace cleave::data
