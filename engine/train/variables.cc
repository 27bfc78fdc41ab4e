#include "engine/train/variables.h"

#include <fnmatch.h>

#include <algorithm>
#include <sstream>

#include "framework/storage/id_index.h"
#include "rpc/protocol/remote_state.h"

namespace cleave::variables {
namespace {

void write_slices(TrainerState& state, const Var& var, const Tensor& value) {
  const Layout& layout = state.plan.analysis().layout;
  std::vector<remote::SliceValue> slices;
  const auto sliced = layout.find(var.attrs.get_or("slot_of", var.name));
  if (sliced == layout.end()) {
    for (int pserver = 0; pserver < state.session().pservers(); ++pserver) {
      slices.push_back({pserver, 0, value});
    }
  } else {
    for (const Slice& slice : sliced->second) {
      const bool whole = slice.suffix.empty() || value.shape().rank() == 0;
      slices.push_back({slice.pserver, whole ? 0 : slice.first_row,
                        whole ? value : value.slice_rows(slice.first_row, slice.rows)});
    }
  }
  remote::write(state.client, var.name, slices);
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
    if (matches(pattern, var)) return "skipped";
  }
  if (!saved.has_var(var.name) || saved.var(var.name).role != var.role)
    return "not in the checkpoint";
  const Type& type = saved.var(var.name).type;
  return type == var.type
             ? ""
             : fmt::format("saved as {}, not {}", to_string(type), to_string(var.type));
}

}  // namespace

std::pair<Ints, Tensor> unite(const Var& var, const PlanClient::Gathered& gathered) {
  IdIndex index;
  index.reset(0);
  std::vector<std::span<const std::byte>> rows;
  for (const auto& [rank, values] : gathered) {
    const auto ids = values.at(0).data.read<int64_t>();
    check_value(values.at(1), dense(var.type.shape.with_rows(std::ssize(ids)), var.type.dtype));
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      const std::span<const std::byte> row = row_of(values[1].data, i);
      if (ids[i] == var.padding_id()) continue;
      const int64_t place = index.insert(ids[i]);
      if (place == std::ssize(rows)) rows.push_back(row);
      if (!std::ranges::equal(rows[place], row)) {
        fail(
            "cannot write '{}': trainer {} gives id {} a second row, which conflicts with the "
            "first",
            var.name, rank, ids[i]);
      }
    }
  }
  Tensor united(var.type.dtype, var.type.shape.with_rows(index.size()));
  for (int64_t place = 0; place < index.size(); ++place) set_row(united, place, rows[place]);
  return {Ints(index.ids().begin(), index.ids().end()), united};
}

Tensor read_rows(TrainerState& state, const std::string& name, std::span<const int64_t> ids) {
  const Var& var = persistent(state.source(), name, true);
  if (var.is_table()) return remote::read_rows(state.client, name, ids);
  check_ids(var, ids);
  return pick_rows(remote::read(state.client, name), ids);
}

void write(TrainerState& state, const std::string& name, const Tensor& value) {
  const Var& var = persistent(state.source(), name, false);
  check_written(name, value, var.type);
  if (var.attrs.flag("rate") && value.item<float>() < 0) {
    fail("cannot write '{}': a rate must be 0 or more, got {}", name, value.item<float>());
  }
  state.jointly(fmt::format("write('{}')", name), {}, [&](const PlanClient::Gathered&) {
    write_slices(state, var, value);
    return std::string();
  });
}

void write_rows(TrainerState& state, const std::string& name, const Tensor& rows,
                std::span<const int64_t> ids) {
  const Var var = with_padding(state.source(), persistent(state.source(), name, true));
  check_rows(var, rows, ids);
  const auto lead = [&](const PlanClient::Gathered& gathered) {
    const auto [all_ids, all_rows] = unite(var, gathered);
    check_ids(var, all_ids);
    if (var.is_table()) {
      remote::write_rows(state.client, name, all_ids, all_rows);
    } else {
      Tensor whole = remote::read(state.client, name);
      for (int64_t place = 0; const int64_t id : all_ids)
        set_row(whole, id, row_of(all_rows, place++));
      write_slices(state, var, whole);
    }
    return std::string();
  };
  state.jointly(fmt::format("write('{}', ids)", name),
                {Tensor::of<int64_t>({std::ssize(ids)}, ids), rows}, lead);
}

WarmStart warm_start(TrainerState& state, const std::filesystem::path& folder, const Names& skip) {
  const Program& source = state.source();
  // The leader tells the others in two lines a variable: its name, and any reason to leave it.
  const auto lead = [&](const PlanClient::Gathered&) {
    const remote::FoundSave save = remote::latest_save(state.client, absolute_folder(folder));
    check_patterns(skip, source, save.source);
    std::string told;
    Names loaded;
    for (const Var& var : source.vars()) {
      const bool is_slot = var.attrs.has("slot_of");
      if (var.role != Role::kParameter && !is_slot) continue;
      if (is_slot &&
          !reason_to_leave(source.var(var.attrs.get<std::string>("slot_of")), save.source, skip)
               .empty()) {
        continue;
      }
      const std::string reason = reason_to_leave(var, save.source, skip);
      if (reason.empty()) loaded.push_back(var.name);
      told += fmt::format("{}\n{}\n", var.name, reason);
    }
    for (const Var& var : save.source.vars()) {
      if (var.role != Role::kParameter || source.has_var(var.name)) continue;
      told += fmt::format("{}\nnot in the program\n", var.name);
    }
    if (loaded.empty()) fail("no parameter can be loaded from {}", folder.native());
    remote::load(state.client, save, source, loaded);
    return told;
  };
  std::istringstream told(
      state.jointly(fmt::format("warm_start('{}')", folder.native()), {}, lead));
  WarmStart result;
  for (std::string name, reason; std::getline(told, name) && std::getline(told, reason);) {
    reason.empty() ? result.loaded.push_back(name) : void(result.left[name] = reason);
  }
  return result;
}

}  // namespace cleave::variables
