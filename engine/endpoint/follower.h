#pragma once

#include <thread>

#include "engine/endpoint/metrics.h"
#include "engine/predictor.h"

namespace cleave::endpoint {

// A thread that keeps a predictor at the newest save that loads. Both must outlive it.
std::jthread follow_saves(Predictor& predictor, Metrics& metrics, double seconds_between);

}  // namespace cleave::endpoint
