#include "engine/serve/remote_tables.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/runtime/routes.h"
#include "rpc/client/exchange.h"

namespace cleave {
namespace {

Cluster checked(const Cluster& cluster) {
  if (cluster.is_local() || cluster.trainers != 1 || cluster.colocate)
    fail("a predictor's cluster needs the addresses of its pservers, and no other trainer");
  return cluster;
}

Program tables_of(const Program& program) {
  Program tables = change_variables(
      program, [](const Var& var) { return var.is_table() ? std::optional(var) : std::nullopt; });
  tables.blocks.clear();
  return tables;
}

}  // namespace

RemoteTables::RemoteTables(const Cluster& cluster, bool in_bytes)
    : job_(checked(cluster)), in_bytes_(in_bytes) {}

std::vector<Message> RemoteTables::to_all(const Message& request) const {
  std::vector<Message> requests(job_.session().pservers(), request);
  return requests;
}

std::vector<Message> RemoteTables::ask(std::vector<Message> requests,
                                       const std::string& call) const {
  Session& session = job_.session();
  std::vector<Session::Ticket> tickets;
  tickets.reserve(requests.size());
  for (int pserver = 0; Message& request : requests)
    tickets.push_back(session.post(pserver++, std::move(request)));
  Replies replies(session, tickets, session.wait(tickets, call));
  if (!replies.error.empty()) throw Error(replies.error);
  return std::move(replies.messages);
}

uint64_t RemoteTables::open(const std::filesystem::path& save, Scope& scope) {
  Message request;
  wire::Serving& serving = *request.as_request().mutable_serving();
  serving.set_version(++versions_);
  serving.mutable_open()->set_save(save.native());
  serving.mutable_open()->set_in_bytes(in_bytes_);
  if (kept_ == 0) request.values = {Tensor::of_bytes(to_binary(tables_of(scope.program())))};
  ask(to_all(request), "loading a save");

  request.values.clear();
  for (const Var& var : scope.program().vars()) {
    if (!var.is_table()) continue;
    serving.mutable_read()->set_table(var.name);
    scope.at(var.name).table->read_through([this, request, &var](std::span<const int64_t> ids,
                                                                 Table::Missing missing,
                                                                 std::span<float> out) {
      const Routes routes = Routes::by_hash(ids, job_.session().pservers(), var.shards());
      std::vector<Value> parts = routes.split(Tensor::of<int64_t>({std::ssize(ids)}, ids));
      std::vector<Message> reads = to_all(request);
      for (size_t pserver = 0; Message& read : reads) {
        read.as_request().mutable_serving()->mutable_read()->set_zeros(missing ==
                                                                       Table::Missing::kZeros);
        read.values = {std::move(parts[pserver++])};
      }
      std::vector<Tensor> rows;
      for (const Message& reply : ask(std::move(reads), "a lookup"))
        rows.push_back(reply.values.at(0).data);
      std::ranges::copy(routes.merge(rows, var.type.shape[1]).read<float>(), out.begin());
    });
  }
  return versions_;
}

void RemoteTables::keep(uint64_t version) {
  Message request;
  request.as_request().mutable_probe();
  if (version != kept_) {
    request.as_request().mutable_serving()->set_version(version);
    request.as_request().mutable_serving()->mutable_keep();
  }
  ask(to_all(request), "loading a save");
  kept_ = version;
}

}  // namespace cleave
