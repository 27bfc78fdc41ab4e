#include "engine/train/variables.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "engine/grow/growth.h"
#include "framework/base/hash.h"
#include "rpc/client/remote_state.h"

namespace cleave::variables {
namespace {

constexpr const char* kSkipped = "skipped";

void write_slices(TrainerState& state, const Var& var, const Tensor& value) {
  const Layout& layout = state.plan.analysis().layout;
  const auto sliced = layout.find(var.attrs.get_or("slot_of", var.name));
  remote::write(state.client, var.name, value,
                sliced == layout.end() ? std::span<const Slice>() : sliced->second);
}

void set_rows(TrainerState& state, const Var& var, const Tensor& ids, const Tensor& rows) {
  if (var.is_table()) {
    remote::write_rows(state.client, var, ids, rows);
    return;
  }
  Tensor whole = remote::read(state.client, var.name);
  put_rows(whole, ids.read<int64_t>(), rows);
  write_slices(state, var, whole);
}

// At a script's start, another value for what no step changes is an edit, and takes effect. Any
// other may well differ at each start, being random or made from the weights.
uint64_t detail_of(const TrainerState& state, const Var& var, const Tensor& value) {
  const bool is_trained = var.trainable() || var.attrs.has("slot_of");
  return is_trained || state.replay.has_called_train() ? 0 : hash_of(value);
}

bool matches(const std::string& pattern, const Var& var) {
  return var.persistent() && fnmatch(pattern.c_str(), var.name.c_str(), 0) == 0;
}

// A mistyped pattern would load just what it was meant to leave.
void check_patterns(const Names& skip, const Program& source, const Program& saved) {
  for (const std::string& pattern : skip) {
    const auto is_match = [&](const Var& var) { return matches(pattern, var); };
    if (std::ranges::none_of(source.vars(), is_match) &&
        std::ranges::none_of(saved.vars(), is_match)) {
      fail("skip: '{}' matches no parameter; a whole layer is written as in 'fc1.*'", pattern);
    }
  }
}

// Empty if the variable can be loaded.
std::string reason_to_leave(const Var& var, const Program& saved, const Names& skip) {
  for (const std::string& pattern : skip) {
    if (matches(pattern, var)) return kSkipped;
  }
  if (!saved.has_var(var.name) || saved.var(var.name).role != var.role)
    return "not in the checkpoint";
  const Type& type = saved.var(var.name).type;
  return type == var.type
             ? ""
             : fmt::format("saved as {}, not {}", to_string(type), to_string(var.type));
}

// In three lines a variable: its name, any reason to leave it, and how it has grown.
std::string tell(const std::string& name, const std::string& reason, const std::string& how = {}) {
  return fmt::format("{}\n{}\n{}\n", name, reason, how);
}

grow::Growth grow_from(TrainerState& state, const remote::FoundSave& save, const Names& skip) {
  grow::Sources sources{
      .saved =
          [&](const std::string& name) { return remote::read_saved(state.client, save, name); },
      .live = [&](const std::string& name) { return remote::read(state.client, name); },
      .has_rows =
          [&](const std::string& name) { return remote::row_count(state.client, name) > 0; }};
  std::set<std::string> skipped;
  for (const Var& var : state.source().vars()) {
    if (reason_to_leave(var, save.source, skip) == kSkipped) skipped.insert(var.name);
  }
  return grow::grow(save.source, state.source(), skipped, sources);
}

std::string load_what_fits(TrainerState& state, const std::filesystem::path& folder,
                           const Names& skip, bool grow) {
  const Program& source = state.source();
  const remote::FoundSave save = remote::latest_save(state.client, remote::absolute_folder(folder));
  check_patterns(skip, source, save.source);
  const grow::Growth growth = grow ? grow_from(state, save, skip) : grow::Growth();
  const auto is_grown = [&](const Var& var) {
    return growth.values.contains(var.name) && save.source.has_var(var.name);
  };
  const auto reason_for = [&](const Var& var) {
    return is_grown(var) ? "" : reason_to_leave(var, save.source, skip);
  };
  std::string told;
  Names loaded;  // by the pservers, as they were saved
  bool takes_any = false;
  for (const Var& var : source.vars()) {
    const bool is_slot = var.attrs.has("slot_of");
    if (var.role != Role::kParameter && !is_slot) continue;
    if (is_slot && !reason_for(source.var(var.attrs.get<std::string>("slot_of"))).empty()) continue;
    const std::string reason = reason_for(var);
    takes_any |= reason.empty();
    if (reason.empty() && !is_grown(var)) loaded.push_back(var.name);
    const auto change = growth.changes.find(var.name);
    told += tell(var.name, reason, change == growth.changes.end() ? "" : change->second);
  }
  for (const Var& var : save.source.vars()) {
    if (var.role != Role::kParameter || source.has_var(var.name)) continue;
    told += tell(var.name, "not in the program");
  }
  if (!takes_any) fail("no parameter can be loaded from {}", folder.native());
  remote::load(state.client, save, source, loaded);
  for (const auto& [name, value] : growth.values) write_slices(state, source.var(name), value);
  return told;
}

}  // namespace

void write(TrainerState& state, const std::string& name, const Tensor& value) {
  const Var& var = persistent(state.source(), name, false);
  check_written(name, value, var.type);
  if (var.attrs.flag("rate") && value.item<float>() < 0) {
    fail("cannot write '{}': a rate must be 0 or more, got {}", name, value.item<float>());
  }
  const std::string call = fmt::format("write('{}')", name);
  state.jointly(call, {}, [&](const PlanClient::Gathered&) {
    // The others may give any value. A rate is exempt, since a schedule gives all the same.
    if (const auto& lost = state.client.progress().lost(); state.options.mode == Mode::kSync &&
                                                           !lost.empty() && lost[0] == 0 &&
                                                           !var.attrs.flag("rate")) {
      fail("cannot write '{}': trainer 0 is dead, and its value is the one that counts", name);
    }
    state.replay.once(call, detail_of(state, var, value), [&] { write_slices(state, var, value); });
    return std::string();
  });
}

void write_rows(TrainerState& state, const std::string& name, const Tensor& rows,
                std::span<const int64_t> ids) {
  const Var var = like_its_table(state.source(), persistent(state.source(), name, true));
  check_rows(var, rows, ids);
  const std::string call = fmt::format("write('{}', ids)", name);
  const auto task = [&](const PlanClient::Gathered& gathered) {
    if (const auto& lost = state.client.progress().lost(); !lost.empty()) {
      fail("cannot write '{}': trainer {} is dead, and its rows would be missing", name, lost[0]);
    }
    const auto [all_ids, all_rows] = unite(var, gathered);
    check_ids(all_ids.read<int64_t>(), var);
    const uint64_t detail = hash_of(all_ids, detail_of(state, var, all_rows));
    state.replay.once(call, detail, [&] { set_rows(state, var, all_ids, all_rows); });
    return std::string();
  };
  state.jointly(call, {Tensor::of<int64_t>({std::ssize(ids)}, ids), rows}, task);
}

std::string warm_start_on_leader(TrainerState& state, const std::filesystem::path& folder,
                                 const Names& skip, bool grow) {
  const std::string call = fmt::format("warm_start('{}')", folder.native());
  std::string told;
  const uint64_t detail = hash_bytes(fmt::format("{}", fmt::join(skip, " ")), grow ? 1 : 0);
  state.replay.once(call, detail, [&] {
    if (state.replay.is_replaying() && !state.replay.has_called_train()) {
      fail(
          "{} would throw away the {} steps that the job has resumed. Give Trainer(init_from=...), "
          "which only a job with no checkpoint of its own makes, or another checkpoint_dir",
          call, state.client.progress().step());
    }
    told = load_what_fits(state, folder, skip, grow);
  });
  return told;
}

WarmStart parse_warm_start(const std::string& told) {
  std::istringstream lines(told);
  WarmStart result;
  for (std::string name, reason, how;
       std::getline(lines, name) && std::getline(lines, reason) && std::getline(lines, how);) {
    if (!how.empty()) result.grown[name] = how;
    if (reason.empty()) {
      result.loaded.push_back(name);
    } else if (how.empty()) {
      result.left[name] = reason;
    }
  }
  return result;
}

}  // namespace cleave::variables
