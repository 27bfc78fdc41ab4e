#pragma once

#include <string>
#include <string_view>

#include "framework/ir/attrs.h"

// When two plans' fingerprints differ, their descriptions show where.
namespace cleave {

// The first few items, and the number of the rest.
std::string join_some(Names items, std::string_view separator);

// From the attributes of any of the plan's programs. The source's text may be appended to it.
std::string describe_plan(const Attrs& attrs);

// "it has `mode = "sync"` where the job has `mode = "async"`"
std::string first_difference(std::string_view own, std::string_view of_job);

}  // namespace cleave
