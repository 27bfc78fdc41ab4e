#include <algorithm>
#include <cmath>
#include <numbers>

#include "framework/base/error.h"
#include "framework/runtime/kernel_context.h"
#include "operators/structural/structural.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

// What multiplies the rate once `done` steps have been applied.
using Factor = double (*)(const Attrs& attrs, int64_t done);

double length(const Attrs& attrs) { return static_cast<double>(attrs.get<int64_t>("steps")); }

double warmup(const Attrs& attrs, int64_t done) {
  return std::min(1.0, static_cast<double>(done + 1) / length(attrs));
}

double exponential(const Attrs& attrs, int64_t done) {
  const double periods = static_cast<double>(done) / length(attrs);
  return std::pow(attrs.get<double>("factor"),
                  attrs.flag("staircase") ? std::floor(periods) : periods);
}

double piecewise(const Attrs& attrs, int64_t done) {
  const Ints& boundaries = attrs.get<Ints>("boundaries");
  const auto passed = std::ranges::upper_bound(boundaries, done) - boundaries.begin();
  return passed == 0 ? 1 : attrs.get<Reals>("factors")[passed - 1];
}

double cosine(const Attrs& attrs, int64_t done) {
  const double progress = std::min(1.0, static_cast<double>(done) / length(attrs));
  return std::lerp(attrs.get<double>("final_factor"), 1.0,
                   (1 + std::cos(std::numbers::pi * progress)) / 2);
}

template <Factor kFactor>
constexpr OpDef schedule(std::string_view name) {
  return {
      .name = name,
      .min_inputs = 2,
      .infer =
          [](ShapeContext& op) {
            expect_scalar(op, 0, DType::kFloat32);
            expect_scalar(op, 1, DType::kInt64);
            check_update_settings(op.attrs());
            kFactor(op.attrs(), 0);  // throws if a setting is missing
            op.add_output(dense({}));
          },
      .kernel =
          [](KernelContext& op) {
            const auto step = op.input(1).data.item<int64_t>();
            if (step < 1) fail("steps count from 1, got {}", step);
            op.output().data.reset<float>({})[0] =
                static_cast<float>(op.input(0).data.item<float>() * kFactor(op.attrs(), step - 1));
          },
  };
}

constexpr OpDef kWarmup = schedule<warmup>("warmup");
constexpr OpDef kExponential = schedule<exponential>("exponential_decay");
constexpr OpDef kPiecewise = schedule<piecewise>("piecewise_decay");
constexpr OpDef kCosine = schedule<cosine>("cosine_decay");

}  // namespace

void add_schedule_ops(OpRegistry& registry) {
  registry.add(std::array{&kWarmup, &kExponential, &kPiecewise, &kCosine});
}

}  // namespace cleave
