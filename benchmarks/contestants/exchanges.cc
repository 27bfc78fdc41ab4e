// usage: exchanges IDS WARM_STEPS sync|async|echo
// Prints the microseconds of a server's CPU time for each of 64 clients' exchanges over gRPC: of a
// pserver on one thread that gets and gives one row, or of a bare stream that echoes as many bytes.
// All clients send, and then all wait for their replies.
#include <absl/synchronization/mutex.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>

#include "benchmarks/contestants/steps.h"
#include "benchmarks/contestants/table_plan.h"
#include "engine/pserver.h"
#include "rpc/transport/address.h"
#include "rpc/transport/socket_network.h"

namespace cleave::benchmarks {
namespace {

constexpr int kClients = 64;
constexpr int kWarmRounds = 100;
constexpr int kRounds = 600;
constexpr size_t kEchoedBytes = 200;

struct Call {
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
  grpc::ByteBuffer bytes;
  enum : uint8_t { kStarts, kReads, kWrites } state = kStarts;
};

void echo_forever(const std::string& address) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials());
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  std::deque<Call> calls(kClients);
  for (Call& call : calls)
    service.RequestCall(&call.context, &call.stream, queue.get(), queue.get(), &call);
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok) && ok;) {
    Call& call = *static_cast<Call*>(tag);
    call.state = call.state == Call::kReads ? Call::kWrites : Call::kReads;
    call.state == Call::kReads ? call.stream.Read(&call.bytes, tag)
                               : call.stream.Write(call.bytes, tag);
  }
}

double microseconds_per_exchange(pid_t server, const std::function<void()>& round) {
  const auto cpu_seconds = [&] {
    clockid_t clock = 0;
    timespec time{};
    if (clock_getcpuclockid(server, &clock) != 0 || clock_gettime(clock, &time) != 0)
      fail("the server has ended");
    return static_cast<double>(time.tv_sec) + (1e-9 * static_cast<double>(time.tv_nsec));
  };
  for (int i = 0; i < kWarmRounds; ++i) round();
  const double before = cpu_seconds();
  for (int i = 0; i < kRounds; ++i) round();
  return 1e6 * (cpu_seconds() - before) / (kRounds * kClients);
}

double ask_for_echoes(pid_t server, const std::string& address) {
  struct Client {
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
    grpc::ByteBuffer reply;
  };
  grpc::CompletionQueue queue;
  const auto await = [&](int count) {
    void* tag = nullptr;
    for (bool ok = false; count > 0; --count) {
      if (!queue.Next(&tag, &ok) || !ok) fail("a stream has broken");
    }
  };
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  std::deque<Client> clients(kClients);
  for (Client& client : clients) {
    client.context.set_wait_for_ready(true);
    client.stream = grpc::GenericStub(grpc::CreateCustomChannel(
                                          address, grpc::InsecureChannelCredentials(), arguments))
                        .PrepareCall(&client.context, "/Echo/Step", &queue);
    client.stream->StartCall(&client);
  }
  await(kClients);
  const grpc::Slice slice(std::string(kEchoedBytes, 'x'));
  const grpc::ByteBuffer request(&slice, 1);
  return microseconds_per_exchange(server, [&] {
    for (Client& client : clients) {
      client.stream->Read(&client.reply, &client);
      client.stream->Write(request, &client);
    }
    await(2 * kClients);
  });
}

double ask_for_rows(pid_t server, const std::string& address, const std::string& token, Mode mode) {
  const TablePlan plan(kClients, mode, kDim);
  const auto network = make_socket_network({.token = token, .shared_memory = false});
  std::vector<Link> links(kClients);
  for (Link& link : links) link = network->connect(address);
  const auto round = [&](const auto& request_of) {
    for (int rank = 0; rank < kClients; ++rank) network->send(links[rank], request_of(rank));
    for (int rank = 0; rank < kClients; ++rank) {
      const std::optional<LinkEvent> event = network->next(30);
      if (!event || !event->message || !event->message->header.has_reply() ||
          event->message->header.reply().status() != wire::OK) {
        fail("a request was not served");
      }
    }
  };
  round([&](int rank) { return plan.hello(rank); });
  round([join = plan.join()](int) { return join; });
  std::vector<Message> steps;
  for (int rank = 0; rank < kClients; ++rank) {
    const Tensor id = Tensor::of<int64_t>({1}, {rank});
    steps.push_back(plan.step(rank, id, id));
  }
  return microseconds_per_exchange(server, [&] { round([&](int rank) { return steps[rank]; }); });
}

double measure(const std::string& kind) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const std::string address = Address{"127.0.0.1", 0}.listen().second.text();
  const Cluster cluster{.token = unique_suffix() + unique_suffix()};
  const pid_t server = fork();
  if (server == 0) {
    kind == "echo" ? echo_forever(address) : serve({.listen = address, .threads = 1}, cluster);
    _exit(0);
  }
  const double cost = kind == "echo"
                          ? ask_for_echoes(server, address)
                          : ask_for_rows(server, address, cluster.token, parse_mode(kind));
  kill(server, SIGKILL);
  waitpid(server, nullptr, 0);
  return cost;
}

}  // namespace
}  // namespace cleave::benchmarks

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  fmt::print("{}\n", cleave::benchmarks::measure(words.at(3)));
}
