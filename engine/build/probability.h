#pragma once

#include "engine/build/builder.h"

// Tells a probability from a logit by the ops that made it.
namespace cleave::nn::detail {

// Of one event for each element: never negative, and either made from a sigmoid or a softmax or at
// most 1. As a logit, such a value could never say that the event is unlikely.
bool is_probability(const Variable& x);
// Of the classes along the last axis: never negative, bounded, and made from a softmax.
bool is_distribution(const Variable& x);
// An input or a part of one, of which only the values can tell.
bool is_fed(const Variable& x);

}  // namespace cleave::nn::detail
