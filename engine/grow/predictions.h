#pragma once

#include <optional>
#include <string>

#include "engine/grow/trace.h"

// A program does not say which of its values are its predictions. They are taken to be each value
// of a sample that has been given a name, and each sample's loss before any weight.
namespace cleave::grow {

// The first of them that `after` does not compute as `before` does, as words for a message.
// Throws if the programs have none to compare.
std::optional<std::string> changed_prediction(const Trace& before, const Trace& after);

}  // namespace cleave::grow
