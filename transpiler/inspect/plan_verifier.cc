#include "transpiler/inspect/plan_verifier.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "framework/base/error.h"
#include "framework/ir/service.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/inspect/transfers.h"
#include "transpiler/pass.h"

namespace cleave {
namespace {

void as_role(const char* role, size_t number, const auto& check) {
  try {
    check();
  } catch (const Error& error) {
    fail("{} {}: {}", role, number, error.what());
  }
}

// A pserver program, as the trainers meet it.
class PserverView {
 public:
  explicit PserverView(const Program& program)
      : program_(&program),
        service_(program),
        readers_(program, &Op::inputs),
        writers_(program, &Op::outputs) {}

  [[nodiscard]] const Program& program() const { return *program_; }

  void take(const Transfer& transfer, const Type& type, size_t trainer) {
    const Type& own = transfer.kind == Transfer::kSend   ? receiver_of(transfer, trainer)
                      : transfer.kind == Transfer::kRecv ? source_of(transfer)
                                                         : rows_of(transfer, trainer);
    if (own != type) fail("it is {} here and {} there", to_string(type), to_string(own));
  }

  void check_senders(size_t trainers) {
    std::set<std::string> parts;
    for (const Block& block : program_->blocks) {
      for (const Op& op : block.ops) {
        if (op.type != ops::kMerge && op.type != ops::kShares) continue;
        const auto merged = std::span(op.inputs).subspan(op.attrs.flag("weighted") ? 1 : 0);
        check_one_from_each(op, merged, trainers);
        parts.insert(merged.begin(), merged.end());
      }
    }
    for (const auto& [table, block] : service_.prefetch_by_table) {
      for (const Op& op : block->ops) parts.insert(op.inputs.begin(), op.inputs.end());
    }
    for (const Var& var : program_->vars()) {
      if (var.role != Role::kInput || parts.contains(var.name)) continue;
      if (senders_[var.name].size() != trainers) {
        fail("{} of the {} trainers send '{}'", senders_[var.name].size(), trainers, var.name);
      }
    }
  }

  [[nodiscard]] bool is_asked_for_rows(const std::string& table, size_t trainer) const {
    return prefetches_.contains({table, trainer});
  }

  void check_updates(const Var& piece, bool is_trained) const {
    const std::set<const Block*>& writers = writers_.of(piece.name).blocks;
    if (writers.size() != (is_trained ? 1 : 0)) {
      fail("{} blocks update '{}', not {}", writers.size(), piece.name, is_trained ? 1 : 0);
    }
    if (!is_trained || piece.role != Role::kParameter) return;
    const Block* block = *writers.begin();
    const auto runs_it = [&](const auto& entry) {
      return entry.second == block && reads(*block, entry.first);
    };
    if (std::ranges::count_if(service_.optimize_by_gradient, runs_it) != 1) {
      fail("grad_to_block must lead from one gradient to the block that updates '{}'", piece.name);
    }
  }

 private:
  [[nodiscard]] bool reads(const Block& block, const std::string& name) const {
    return readers_.of(name).blocks.contains(&block);
  }

  const Type& receiver_of(const Transfer& send, size_t trainer) {
    if (!program_->has_var(send.name) || program_->var(send.name).role != Role::kInput) {
      fail("that has no such input");
    }
    const auto phase = std::ranges::find(service_.phases, send.phase);
    if (phase == service_.phases.end()) fail("that has no phase '{}'", send.phase);
    for (auto earlier = service_.phases.begin(); earlier != phase; ++earlier) {
      const Block* block = program_->find_block(*earlier);
      if (block != nullptr && reads(*block, send.name)) {
        fail("it comes in the phase '{}', but '{}' reads it", send.phase, *earlier);
      }
    }
    if (!senders_[send.name].insert(trainer).second && !send.can_repeat) fail("it is sent twice");
    return program_->var(send.name).type;
  }

  [[nodiscard]] const Type& source_of(const Transfer& recv) const {
    if (!program_->has_var(recv.name) || program_->var(recv.name).role == Role::kInput) {
      fail("that neither holds nor computes it");
    }
    if (recv.frozen && !writers_.of(recv.name).ops.empty())
      fail("it is taken as frozen, but it changes");
    return program_->var(recv.name).type;
  }

  const Type& rows_of(const Transfer& prefetch, size_t trainer) {
    const auto at = service_.prefetch_by_table.find(prefetch.name);
    if (at == service_.prefetch_by_table.end() || !reads(*at->second, prefetch.name) ||
        at->second->ops.back().outputs.size() != 1) {
      fail("that has no block which reads the table");
    }
    prefetches_.emplace(prefetch.name, trainer);
    return program_->var(at->second->ops.back().outputs[0]).type;
  }

  // In the trainers' order, on which the shares and the rounding depend.
  void check_one_from_each(const Op& op, std::span<const std::string> parts, size_t trainers) {
    if (parts.size() != trainers) {
      fail("'{}' merges {} parts, but there are {} trainers", op.outputs[0], parts.size(),
           trainers);
    }
    for (size_t trainer = 0; trainer < trainers; ++trainer) {
      if (senders_[parts[trainer]] != std::set{trainer}) {
        fail("'{}' must come from trainer {} and no other", parts[trainer], trainer);
      }
    }
  }

  const Program* program_;
  Service service_;
  Mentions readers_;
  Mentions writers_;
  std::map<std::string, std::set<size_t>> senders_;
  std::set<std::pair<std::string, size_t>> prefetches_;
};

void check_transfers(const Program& program, size_t trainer, std::span<PserverView> pservers) {
  static constexpr std::array kVerbs{"sends '{}' to", "receives '{}' from", "prefetches '{}' from"};
  std::set<std::string> tables;
  for (const Transfer& transfer : transfers_of(program)) {
    try {
      if (transfer.pserver >= std::ssize(pservers)) fail("there is no such pserver");
      pservers[transfer.pserver].take(transfer, program.var(transfer.value).type, trainer);
    } catch (const Error& error) {
      fail("it {} pserver {}, but {}",
           fmt::format(fmt::runtime(kVerbs.at(transfer.kind)), transfer.name), transfer.pserver,
           error.what());
    }
    if (transfer.kind == Transfer::kPrefetch) tables.insert(transfer.name);
  }
  for (const std::string& table : tables) {
    for (size_t pserver = 0; pserver < pservers.size(); ++pserver) {
      if (pservers[pserver].is_asked_for_rows(table, trainer)) continue;
      fail("it never asks pserver {} for its rows of '{}'", pserver, table);
    }
  }
}

// What one pserver holds of a variable of the source.
struct Piece {
  size_t pserver;
  const Var* var;
};
using Pieces = std::vector<Piece>;

void check_tiling(const Var& whole, Pieces pieces) {
  std::ranges::stable_sort(pieces, {}, [](const Piece& piece) { return piece.var->first_row(); });
  if (pieces.empty()) fail("no pserver holds '{}'", whole.name);
  int64_t next = 0;
  for (const auto& [pserver, var] : pieces) {
    if (var->first_row() < next)
      fail("row {} of '{}' has two owners", var->first_row(), whole.name);
    if (var->first_row() > next) break;
    Type type = whole.type;
    if (type.shape.rank() > 0) type.shape[0] = var->type.shape.rows();
    if (var->type != type) {
      fail("'{}' on pserver {} is {}, which is no slice of {}", var->name, pserver,
           to_string(var->type), to_string(whole.type));
    }
    next += type.shape.rows();
  }
  const int64_t rows = whole.type.shape.rows();
  if (next < rows) fail("row {} of '{}' has no owner", next, whole.name);
  if (next > rows) fail("the slices of '{}' have {} rows, not {}", whole.name, next, rows);
}

// A slot is cut like its parameter, except that each slice has its own copy of a scalar.
void check_beside(const Var& slot, const Pieces& pieces, const Pieces& of_parameter) {
  const auto is_beside = [&](const Piece& piece, const Piece& parameter) {
    return piece.pserver == parameter.pserver &&
           (slot.type.shape.rank() == 0 || piece.var->first_row() == parameter.var->first_row());
  };
  if (!std::ranges::is_permutation(pieces, of_parameter, is_beside)) {
    fail("the slot '{}' is not where the slices of its parameter are", slot.name);
  }
}

void check_everywhere(const Var& whole, const Pieces& pieces, size_t pservers) {
  for (size_t pserver = 0; pserver < pservers; ++pserver) {
    if (pserver >= pieces.size() || pieces[pserver].pserver != pserver ||
        pieces[pserver].var->type != whole.type) {
      fail("pserver {} must hold '{}' as {}", pserver, whole.name, to_string(whole.type));
    }
  }
}

void check_owners(const Program& source, std::span<const PserverView> pservers) {
  std::map<std::string, Pieces> pieces;
  for (size_t pserver = 0; pserver < pservers.size(); ++pserver) {
    for (const Var& var : pservers[pserver].program().vars()) {
      if (!var.persistent()) continue;
      if (!source.has_var(var.whole_name())) {
        fail("pserver {} holds '{}', which is no part of the source", pserver, var.name);
      }
      pieces[var.whole_name()].push_back({pserver, &var});
    }
  }
  const Mentions updates(source, &Op::outputs);
  for (const Var& whole : source.vars()) {
    if (!whole.persistent()) continue;
    const Var& owner = source.var(whole.attrs.get_or("slot_of", whole.name));
    const Pieces& own = pieces[whole.name];
    if (owner.is_table() || owner.role == Role::kState) {
      check_everywhere(whole, own, pservers.size());
    } else {
      if (&owner == &whole || whole.type.shape.rank() > 0) check_tiling(whole, own);
      if (&owner != &whole) check_beside(whole, own, pieces[owner.name]);
    }
    for (const Piece& piece : own) {
      as_role("pserver", piece.pserver, [&] {
        pservers[piece.pserver].check_updates(*piece.var, !updates.of(whole.name).ops.empty());
      });
    }
  }
}

void check_places(const char* role, std::span<const Program> programs, const Program& first) {
  for (size_t number = 0; number < programs.size(); ++number) {
    as_role(role, number, [&] {
      const Attrs& attrs = programs[number].attrs;
      if (attrs.get_or<int64_t>(role, -1) != static_cast<int64_t>(number)) {
        fail("this is another role's program");
      }
      if (attrs.get<std::string>("plan") != first.attrs.get<std::string>("plan")) {
        fail("it is of another plan than trainer 0");
      }
      const int64_t count = attrs.get<int64_t>(std::string(role) + "s");
      if (count != std::ssize(programs)) {
        fail("its plan has {} {}s, not {}", count, role, programs.size());
      }
    });
  }
}

}  // namespace

void verify_plan(const Program& source, std::span<const Program> trainers,
                 std::span<const Program> pservers) {
  if (trainers.empty() || pservers.empty()) fail("a plan needs a trainer and a pserver");
  check_places("trainer", trainers, trainers[0]);
  check_places("pserver", pservers, trainers[0]);
  std::vector<PserverView> served;
  for (size_t i = 0; i < pservers.size(); ++i) {
    as_role("pserver", i, [&] { served.emplace_back(pservers[i]); });
  }
  check_owners(source, served);
  for (size_t i = 0; i < trainers.size(); ++i) {
    as_role("trainer", i, [&] { check_transfers(trainers[i], i, served); });
  }
  for (size_t i = 0; i < served.size(); ++i) {
    as_role("pserver", i, [&] { served[i].check_senders(trainers.size()); });
  }
}

}  // namespace cleave
