#include "rpc/protocol/remote_state.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/storage/checkpoint.h"
#include "framework/storage/sharding.h"

namespace cleave::remote {
namespace {

using Requests = std::vector<std::pair<int, Message>>;

wire::Command& command_of(Message& request) {
  return *request.header.mutable_request()->mutable_command();
}

Message command(wire::Command::Verb verb, const std::string& name,
                const std::filesystem::path& folder = {}) {
  Message request;
  command_of(request).set_verb(verb);
  command_of(request).set_name(name);
  command_of(request).set_folder(folder.native());
  return request;
}

Requests to_all(const PlanClient& client, const Message& request) {
  Requests requests;
  for (int pserver = 0; pserver < client.session().pservers(); ++pserver) {
    requests.emplace_back(pserver, request);
  }
  return requests;
}

wire::Reply ask_first(PlanClient& client, const Message& request, const std::string& call) {
  return client.ask({{0, request}}, call)[0].header.reply();
}

bool says_yes(const wire::Reply& reply) { return std::ranges::count(reply.counts(), 1) > 0; }

// For each pserver, the places in the list of the ids that it owns.
std::vector<Ints> places_by_owner(const PlanClient& client, std::span<const int64_t> ids) {
  std::vector<Ints> places(client.session().pservers());
  for (int64_t place = 0; const int64_t id : ids) {
    places[owner_of(id, client.session().pservers())].push_back(place++);
  }
  return places;
}

template <typename T>
Tensor pick(std::span<const T> rows, const Shape& shape, const Ints& places) {
  Tensor picked;
  auto next = picked.reset<T>(shape.with_rows(std::ssize(places))).begin();
  const int64_t width = shape.row_size();
  for (const int64_t place : places) {
    next = std::ranges::copy(rows.subspan(place * width, width), next).out;
  }
  return picked;
}

}  // namespace

Tensor read(PlanClient& client, const std::string& name) {
  // Copies on several pservers are equal, and count once.
  std::map<int64_t, Tensor> by_first_row;
  for (const Message& reply :
       client.ask(to_all(client, command(wire::Command::READ, name)), "read")) {
    for (size_t i = 0; const int64_t first_row : reply.header.reply().counts()) {
      by_first_row.try_emplace(first_row, reply.values.at(i++).data);
    }
  }
  if (by_first_row.empty()) fail("no pserver holds '{}'", name);
  std::vector<Tensor> slices;
  slices.reserve(by_first_row.size());
  for (const auto& [first_row, slice] : by_first_row) slices.push_back(slice);
  return concat_rows(slices);
}

Tensor read_rows(PlanClient& client, const std::string& table, std::span<const int64_t> ids) {
  const std::vector<Ints> places = places_by_owner(client, ids);
  Requests requests = to_all(client, command(wire::Command::READ, table));
  for (auto& [pserver, request] : requests) request.values = {pick(ids, {0}, places[pserver])};
  const std::vector<Message> replies = client.ask(std::move(requests), "read");

  const int64_t width = replies[0].values.at(0).data.row_size();
  Tensor rows;
  float* out = rows.reset<float>({std::ssize(ids), width}).data();
  for (size_t pserver = 0; pserver < replies.size(); ++pserver) {
    const Value& part = replies[pserver].values.at(0);
    check_value(part, dense({std::ssize(places[pserver]), width}));
    const float* row = part.data.read<float>().data();
    for (const int64_t place : places[pserver]) {
      std::copy_n(std::exchange(row, row + width), width, out + (place * width));
    }
  }
  return rows;
}

int64_t row_count(PlanClient& client, const std::string& table) {
  int64_t rows = 0;
  for (const Message& reply :
       client.ask(to_all(client, command(wire::Command::ROW_COUNT, table)), "row_count")) {
    for (const int64_t count : reply.header.reply().counts()) rows += count;
  }
  return rows;
}

int64_t latest_epoch(PlanClient& client) {
  Message request = command(wire::Command::STATE, "");
  command_of(request).set_partial(true);
  return ask_first(client, request, "a query").pass().epoch();
}

FoundPass open_pass(PlanClient& client, const std::string& source, const std::string& former,
                    const wire::Deal& cut) {
  Message request = command(wire::Command::STATE, source);
  command_of(request).set_former_name(former);
  *command_of(request).mutable_deal() = cut;
  const wire::Reply reply = ask_first(client, request, "a query");
  return {reply.pass(), says_yes(reply)};
}

wire::Pass deal(PlanClient& client, const std::string& source, const wire::Deal& cut,
                bool restart) {
  Message request = command(wire::Command::DEAL, source);
  *command_of(request).mutable_deal() = cut;
  command_of(request).set_restart(restart);
  return ask_first(client, request, "a query").pass();
}

int64_t passes_of(PlanClient& client, uint64_t hash) {
  Message request = command(wire::Command::PASSES, "");
  request.values = {Tensor::of<int64_t>({1}, {static_cast<int64_t>(hash)})};
  const wire::Reply reply = ask_first(client, request, "a query");
  return reply.counts().empty() ? 0 : reply.counts(0);
}

void note_call(PlanClient& client, const std::string& call) {
  ask_first(client, command(wire::Command::NOTE_CALL, call), "a query");
}

bool recall(PlanClient& client, const std::string& call) {
  return says_yes(ask_first(client, command(wire::Command::RECALL, call), "a query"));
}

void write(PlanClient& client, const std::string& name, std::span<const SliceValue> slices) {
  Requests requests;
  for (const SliceValue& slice : slices) {
    Message& request =
        requests.emplace_back(slice.pserver, command(wire::Command::WRITE, name)).second;
    command_of(request).set_first_row(slice.first_row);
    request.values = {slice.value};
  }
  if (std::ranges::count(slices, 0, &SliceValue::pserver) == 0) {
    requests.emplace_back(0, command(wire::Command::WRITTEN, name));
  }
  client.ask(std::move(requests), "write");
}

void write_rows(PlanClient& client, const std::string& table, std::span<const int64_t> ids,
                const Tensor& rows) {
  const std::vector<Ints> places = places_by_owner(client, ids);
  Requests requests = to_all(client, command(wire::Command::ROOM, table));
  for (auto& [pserver, request] : requests) request.values = {pick(ids, {0}, places[pserver])};
  client.ask(requests, "write");
  for (auto& [pserver, request] : requests) {
    command_of(request).set_verb(wire::Command::WRITE);
    request.values.insert(request.values.begin(),
                          pick(rows.read<float>(), rows.shape(), places[pserver]));
  }
  client.ask(std::move(requests), "write");
}

void save(PlanClient& client, const std::filesystem::path& folder, const Program& source, int keep,
          std::span<const uint64_t> with_plans) {
  const std::string name = new_save_name(client.progress().step());
  try {
    Message commit = command(wire::Command::COMMIT, name, folder);
    command_of(commit).set_keep(keep);
    commit.values = {Tensor::of_bytes(to_binary(source))};
    Message write = command(wire::Command::SAVE, name, folder);
    command_of(write).mutable_with_plans()->Add(with_plans.begin(), with_plans.end());
    *command_of(write).mutable_idle() = *command_of(commit).mutable_idle() =
        client.progress().idle();
    for (const Message& reply : client.ask(to_all(client, write), "save")) {
      command_of(commit).mutable_pushes()->MergeFrom(reply.header.reply().counts());
      for (const std::string& record : reply.header.reply().texts()) {
        commit.values.emplace_back(Tensor::of_bytes(record));
      }
    }
    client.ask({{0, commit}}, "save");
  } catch (const Error& error) {
    if (!client.session().is_open()) throw;
    try {
      client.ask(to_all(client, command(wire::Command::DISCARD, name, folder)), "save");
    } catch (const Error&) {
      // A pserver that refused the folder refuses this too, for the same reason.
      if (!client.session().is_open()) throw;
    }
    fail("cannot save to {}: {}", folder.native(), error.what());
  }
}

bool claim(PlanClient& client, const std::filesystem::path& folder) {
  return says_yes(ask_first(client, command(wire::Command::CLAIM, "", folder), "load"));
}

FoundSave latest_save(PlanClient& client, const std::filesystem::path& folder) {
  const Message reply = client.ask({{0, command(wire::Command::FIND, "", folder)}}, "load")[0];
  return {reply.values.at(0).data.as_bytes_view(),
          parse_binary(reply.values.at(1).data.as_bytes_view())};
}

Tensor read_saved(PlanClient& client, const FoundSave& save, const std::string& name) {
  const Message reply = client.ask({{0, command(wire::Command::FIND, name, save.path)}}, "load")[0];
  if (reply.values.size() < 3) fail("pserver 0 is too old to read '{}' from a save", name);
  check_value(reply.values[2], save.source.var(name).type);
  return reply.values[2].data;
}

void load(PlanClient& client, const FoundSave& save, const Program& source,
          const std::optional<Names>& only, std::span<const uint64_t> with_plans) {
  Message request = command(wire::Command::CHECK, "", save.path);
  command_of(request).mutable_with_plans()->Add(with_plans.begin(), with_plans.end());
  command_of(request).set_partial(only.has_value());
  for (const std::string& name : only.value_or(Names())) command_of(request).add_only(name);
  request.values = {Tensor::of_bytes(to_binary(source))};
  client.ask(to_all(client, request), "load");
  request.values.clear();
  command_of(request).set_verb(wire::Command::LOAD);
  try {
    client.ask(to_all(client, request), "load");
  } catch (const Error& error) {
    // Some pservers may have loaded, and others not.
    client.session().abort_and_throw(error.what());
  }
}

}  // namespace cleave::remote
