#include "framework/runtime/tiles.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"

namespace cleave {
namespace {

constexpr int64_t kWantedTiles = 16;  // a smaller batch gets smaller tiles, to occupy the threads
constexpr int64_t kMostGroups = 32;   // each has its own sums

void add_term(Value& sum, Value term) {
  if (!sum.present()) {
    sum = std::move(term);
    return;
  }
  vectorized([to = sum.data.write<float>(), from = term.data.read<float>().data()] {
    add_row(to.data(), from, std::ssize(to));
  });
}

}  // namespace

// What one thread needs for its tiles.
struct TiledOps::Lane {
  explicit Lane(const Frame& whole) : values(whole.values.size()), scratch(whole.scratch.size()) {}

  Buffer::Cache buffers;
  std::vector<Value> values;
  std::vector<std::shared_ptr<void>> scratch;
  bool has_shared = false;
};

class TiledOps::Run {
 public:
  Run(const TiledOps& ops, const Frame& whole, int64_t samples, int64_t size)
      : ops_(&ops),
        whole_(whole),
        samples_(samples),
        size_(size),
        tiles_(ceil_div(samples, size)),
        outputs_(ops.outputs_.size()) {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Output& output = outputs_[i];
      output.var = ops.outputs_[i];
      const Type& type = ops.type_of(output.var);
      output.is_sum = !type.shape.has_batch();
      if (output.is_sum || !type.shape.is_static(1)) {
        output.parts.resize(output.is_sum ? groups() : tiles_);
        continue;
      }
      Tensor& rows = whole.values[output.var].data;
      rows.reset(type.dtype, type.shape.with_rows(samples));
      output.rows = rows.writable_bytes();
    }
  }

  [[nodiscard]] int64_t groups() const { return std::min(tiles_, kMostGroups); }

  void run_group(int64_t group, Lane& lane, const auto& run_ops) {
    const Buffer::Cache::Use use(lane.buffers);
    if (!std::exchange(lane.has_shared, true)) {
      for (const int var : ops_->shared_) lane.values[var] = whole_.values[var];
    }
    for (int64_t tile = group * tiles_ / groups(); tile < (group + 1) * tiles_ / groups(); ++tile) {
      const int64_t first = tile * size_;
      for (const int var : ops_->per_sample_) {
        lane.values[var] =
            slice_samples(whole_.values[var], first, std::min(size_, samples_ - first));
      }
      run_ops(Frame{lane.values, lane.scratch}, first);
      for (Output& output : outputs_) {
        Value part = std::exchange(lane.values[output.var], {});
        if (output.is_sum) {
          add_term(output.parts[group], std::move(part));
        } else if (output.parts.empty()) {
          std::ranges::copy(part.data.bytes(),
                            &output.rows[first * (output.rows.size() / samples_)]);
        } else {
          output.parts[tile] = std::move(part);
        }
      }
    }
  }

  void finish() {
    for (Output& output : outputs_) {
      if (output.parts.empty()) continue;
      Value& whole = whole_.values[output.var];
      whole = output.is_sum ? Value() : join_samples(output.parts);
      if (!output.is_sum) continue;
      for (Value& part : output.parts) add_term(whole, std::move(part));
    }
  }

 private:
  struct Output {
    int var = 0;
    bool is_sum = false;
    std::span<std::byte> rows;  // if each sample's place is known
    std::vector<Value> parts;   // or else each tile's rows, or each group's sum
  };

  const TiledOps* ops_;
  Frame whole_;
  int64_t samples_;
  int64_t size_;
  int64_t tiles_;
  std::vector<Output> outputs_;
};

TiledOps::TiledOps(const Program& program, const Attrs& attrs, std::span<const int> inputs)
    : program_(&program), most_(attrs.get<int64_t>("most")), least_(attrs.get<int64_t>("least")) {
  for (const int var : inputs)
    (type_of(var).shape.has_batch() ? per_sample_ : shared_).push_back(var);
}

bool TiledOps::run(const Frame& whole, std::shared_ptr<void>& memory,
                   absl::FunctionRef<void(const Frame&, int64_t)> run_ops) const {
  const int64_t samples = whole.values[per_sample_.at(0)].samples();
  const auto even = static_cast<int64_t>(std::bit_floor<uint64_t>(samples / kWantedTiles));
  const int64_t size = std::clamp(even, least_, most_);
  if (samples <= size) return false;

  if (!memory) memory = std::make_shared<std::deque<Lane>>();
  auto& lanes = *static_cast<std::deque<Lane>*>(memory.get());
  while (std::ssize(lanes) < parallel_threads()) lanes.emplace_back(whole);
  Run run(*this, whole, samples, size);
  try {
    parallel_for(run.groups(),
                 [&](int64_t group, int slot) { run.run_group(group, lanes[slot], run_ops); });
  } catch (...) {
    memory.reset();
    throw;
  }
  run.finish();
  // A weight that is still held here would be copied by its update.
  for (Lane& lane : lanes) {
    lane.has_shared = false;
    for (const auto* inputs : {&shared_, &per_sample_}) {
      for (const int var : *inputs) lane.values[var] = Value();
    }
  }
  return true;
}

}  // namespace cleave
