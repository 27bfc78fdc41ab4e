#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {
namespace {

// What goes to each pserver in one phase.
class Sends {
 public:
  explicit Sends(int pservers) : values_(pservers), names_(pservers) {}

  void add(int pserver, const std::string& value, const std::string& name) {
    values_[pserver].push_back(value);
    names_[pserver].push_back(name);
  }
  void add_for_all(const std::string& value, const std::string& name) {
    for (int pserver = 0; pserver < std::ssize(values_); ++pserver) add(pserver, value, name);
  }

  void flush(Program& program, const Target& trainer, std::string_view phase) {
    for (int64_t pserver = 0; pserver < std::ssize(values_); ++pserver) {
      const Attrs attrs{{"pserver", pserver},
                        {"names", std::exchange(names_[pserver], {})},
                        {"phase", std::string(phase)}};
      trainer.append(program, kPushBlock,
                     {ops::kSend, std::exchange(values_[pserver], {}), {}, attrs});
    }
  }

 private:
  std::vector<Names> values_;
  std::vector<Names> names_;
};

void cut_table_gradient(Program& program, const Target& trainer, const std::string& table,
                        Sends& sends) {
  const Names parts = table_grad_list(trainer, table);
  trainer.append(program, kPushBlock,
                 {ops::kSplitIds,
                  {grad_name(table)},
                  parts,
                  routing(trainer->source.var(table), {{"parts", std::ssize(parts)}})});
  for (int pserver = 0; const std::string& part : parts) sends.add(pserver++, part, part);
}

void cut_dense_gradient(Program& program, const Target& trainer, const std::string& parameter,
                        Sends& sends) {
  const std::string gradient = grad_name(parameter);
  Names blocks;
  Ints rows;
  for (const Slice& slice : trainer->slices(parameter)) {
    blocks.push_back(trainer->from_trainer(gradient + slice.suffix, trainer.number));
    rows.push_back(slice.rows);
    sends.add(slice.pserver, slice.suffix.empty() ? gradient : blocks.back(), blocks.back());
  }
  if (blocks.size() == 1) return;
  trainer.append(program, kPushBlock, {ops::kSplit, {gradient}, blocks, {{"rows", rows}}});
}

// Each pserver measures the merged gradients that it owns, and every trainer adds the parts up.
void relay_measures(Program& program, const Target& trainer) {
  std::vector<Op> totals;
  for (const Op& measure : trainer->updates.measures) {
    Op& total = totals.emplace_back(Op{ops::kSum, {}, measure.outputs});
    for (const int pserver : trainer->pservers_of(measure)) {
      const std::string& part = total.inputs.emplace_back(on_pserver(measure.outputs[0], pserver));
      program.clone_variable(trainer->source.var(measure.outputs[0]), part);
      trainer.append(program, kPushBlock,
                     {ops::kRecv, {}, {part}, {{"pserver", int64_t{pserver}}}});
    }
  }
  trainer.append(program, kPushBlock, {ops::kExchange});
  for (Op& total : totals) trainer.append(program, kPushBlock, std::move(total));
}

}  // namespace

Attrs routing(const Var& table, Attrs attrs) {
  if (table.shards() != kLogicalShards) attrs.set("shards", int64_t{table.shards()});
  return attrs;
}

Names table_grad_list(const Target& trainer, const std::string& table) {
  std::string stem = grad_name(table);
  if (trainer->options.mode == Mode::kSync) stem = on_trainer(stem, trainer.number);
  return trainer->on_each_pserver(stem);
}

Program send_gradients(Program program, const Target& trainer) {
  Sends sends(trainer->options.pservers);
  sends.add_for_all(kWeightVar, trainer->from_trainer(kWeightVar, trainer.number));
  for (const std::string& name : trainer->updates.trained) {
    const auto cut = trainer->source.var(name).is_table() ? cut_table_gradient : cut_dense_gradient;
    cut(program, trainer, name, sends);
  }
  if (trainer->relays_measures()) {
    sends.flush(program, trainer, kMeasurePhase);
    relay_measures(program, trainer);
  }
  for (const Op& measure : trainer->updates.measures) {
    if (!trainer->relays_measures()) trainer.append(program, kPushBlock, measure);
    sends.add_for_all(measure.outputs[0], measure.outputs[0]);
  }
  sends.flush(program, trainer, kStepPhase);
  trainer.append(program, kFlushBlock, {ops::kExchange});
  return program;
}

}  // namespace cleave::trainer_passes
