#include "rpc/transport/grpc_network.h"

#include <absl/synchronization/mutex.h>
#include <grpcpp/grpcpp.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "framework/base/error.h"
#include "framework/base/owning_process.h"
#include "rpc/transport/acceptor.h"
#include "rpc/transport/address.h"
#include "rpc/transport/grpc_security.h"
#include "rpc/transport/grpc_stream.h"

namespace cleave {
namespace {

constexpr const char* kMethod = "/cleave.Pserver/Link";
constexpr std::string_view kHealthService = "/grpc.health.v1.Health/";
constexpr std::string_view kHealthCheck = "/grpc.health.v1.Health/Check";
constexpr int kMaxPieceBytes = kWirePieceBytes + kMaxHeaderBytes + 1024;
// Time in which this process itself stood still must not count against its peers.
constexpr Seconds kLongestStride = 0.25;

constexpr std::array<std::pair<const char*, int>, 5> kBothEnds{{
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxPieceBytes},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxPieceBytes},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 2 * kMaxPieceBytes},
    {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
}};

// A target of gRPC's has addresses of one family, and is a URI.
std::string target_of(const std::vector<Address>& addresses) {
  const bool has_ipv6 = std::ranges::any_of(addresses, &Address::is_ipv6);
  std::string target = has_ipv6 ? "ipv6:" : "ipv4:";
  for (Address address : addresses) {
    if (has_ipv6 && !address.is_ipv6()) address.host.insert(0, "::ffff:");
    if (const size_t zone = address.host.find('%'); zone != std::string::npos) {
      address.host.insert(zone + 1, "25");
    }
    target += address.text() + ",";
  }
  target.pop_back();
  return target;
}

// gRPC mallocs a buffer for each read. By default glibc soon hands those back to the kernel, and
// every page faults again. Once a large block has been freed, it keeps up to twice that much, if
// the block had under 32 MiB.
void let_malloc_keep_buffers() {
  constexpr size_t kBlockBytes = size_t{31} << 20U;
  void* volatile block = operator new(kBlockBytes);
  operator delete(block);
}

// Callers write from their own thread. Reading and heartbeats are left to a thread of its own.
class GrpcNetwork final : public RealNetwork, private Wire {
 public:
  explicit GrpcNetwork(GrpcOptions options)
      : running_(&running()),
        options_(std::move(options)),
        security_(options_),
        link_manager_(*this, options_.dead, draw_seed(),
                      [this](LinkEvent event) { arrived_.push_back(std::move(event)); }) {
    if (options_.listen.empty()) {
      queue_ = std::make_unique<grpc::CompletionQueue>();
    } else {
      listen();
    }
    thread_ = std::thread([this] { poll(); });
    const std::scoped_lock lock(running_->mutex);
    running_->networks.insert(this);
  }
  GrpcNetwork(const GrpcNetwork&) = delete;
  GrpcNetwork& operator=(const GrpcNetwork&) = delete;

  ~GrpcNetwork() override {
    GrpcNetwork::drain(kLinger);
    const std::scoped_lock lock(running_->mutex);
    if (running_->networks.erase(this) > 0) shut_down();
  }

  Link connect(const std::string& address) override {
    const std::scoped_lock lock(mutex_);
    return link_manager_.connect(address);
  }
  void send(Link link, Message message) override {
    const std::scoped_lock lock(mutex_);
    link_manager_.send(link, std::move(message));
  }
  void close(Link link) override {
    const std::scoped_lock lock(mutex_);
    link_manager_.close(link);
  }
  LinkHealth health(Link link) override {
    const std::scoped_lock lock(mutex_);
    return link_manager_.health(link);
  }
  bool drain(Seconds patience) override {
    std::unique_lock lock(mutex_);
    return polled_.wait_for(lock, std::chrono::duration<Seconds>(patience),
                            [&] { return stopping_ || !link_manager_.lingers(); });
  }
  Traffic traffic() override {
    const std::scoped_lock lock(mutex_);
    return traffic_;
  }
  [[nodiscard]] std::string address() const override { return address_; }

 private:
  struct Running {
    std::mutex mutex;
    std::set<GrpcNetwork*> networks;
    OwningProcess owner;
  };

  // Unless this is the first to use OpenSSL, that frees its state when the process exits, and
  // crashes any thread that then uses it or ends. A handler that is registered later runs earlier.
  // It spares a network with an open link, whose job a static object's destructor may yet leave.
  static Running& running() {
    static Running* const all = [] {
      OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
      std::ignore = std::atexit([] {
        if (running().owner.is_another()) return;
        const std::scoped_lock lock(running().mutex);
        if (!running().networks.empty())
          grpc_init();  // so that its own threads idle, and do not end
        std::erase_if(running().networks, std::mem_fn(&GrpcNetwork::shut_down_if_unused));
      });
      return new Running;
    }();
    return *all;
  }

  bool shut_down_if_unused() {
    if (const std::scoped_lock lock(mutex_); link_manager_.has_open_links()) return false;
    shut_down();
    return true;
  }

  // From here on, nothing is sent or received.
  void shut_down() {
    acceptor_.reset();
    std::unique_lock lock(mutex_);
    stopping_ = true;
    for (const auto& [connection, stream] : streams_) stream->cancel();
    lock.unlock();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    lock.lock();
    polled_.wait(lock, [&] { return streams_.empty(); });
    lock.unlock();
    queue_->Shutdown();
    thread_.join();
    server_.reset();
    queue_.reset();
  }

  static uint64_t draw_seed() {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }

  std::vector<Socket> open_ports() {
    std::vector<Socket> sockets;
    auto [socket, bound] = Address::parse(options_.listen).listen();
    sockets.push_back(std::move(socket));
    address_ = bound.text();
    on_loopback_ = bound.is_loopback();
    if (options_.second_listen.empty()) return sockets;
    try {
      sockets.push_back(Address::parse(options_.second_listen).listen().first);
      on_loopback_ = false;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is not free.
    }
    return sockets;
  }

  void listen() {
    using Entrance = grpc::experimental::ExternalConnectionAcceptor;
    std::vector<Socket> sockets = open_ports();
    grpc::ServerBuilder builder;
    const auto add_entrance = [&](const auto& credentials) -> std::shared_ptr<Entrance> {
      return builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    };
    const auto plain = add_entrance(grpc::InsecureServerCredentials());
    const auto tls = add_entrance(security_.tls_for_listening());
    for (const auto& [name, value] : kBothEnds) builder.AddChannelArgument(name, value);
    builder.RegisterAsyncGenericService(&service_);
    std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
    server_queue_ = queue.get();
    queue_ = std::move(queue);
    server_ = builder.BuildAndStart();
    if (!server_) fail("cannot listen on {}: gRPC did not start", options_.listen);
    acceptor_.emplace(std::move(sockets), [plain, tls](Socket connection, bool is_tls) {
      Entrance::NewConnectionParameters parameters;
      parameters.fd = connection.release();
      (is_tls ? tls : plain)->HandleNewConnection(&parameters);
    });
    await_call();
  }

  GrpcStream& add_stream() {
    const Connection number = ++last_connection_;
    return *(streams_[number] = std::make_unique<GrpcStream>(number, security_.keys()));
  }

  void await_call() {
    GrpcStream& stream = add_stream();
    stream.server_context = std::make_unique<grpc::GenericServerContext>();
    stream.server =
        std::make_unique<grpc::GenericServerAsyncReaderWriter>(stream.server_context.get());
    service_.RequestCall(stream.server_context.get(), stream.server.get(), server_queue_,
                         server_queue_, stream.begin(GrpcStream::kStart));
  }

  Connection dial(const std::string& address) override {
    if (stopping_) return ++last_connection_;
    GrpcStream& stream = add_stream();
    stream.dialled = address;
    if (!call_if_resolved(stream)) unresolved_.push_back(stream.connection);
    return stream.connection;
  }

  // A name that has no address leaves the stream ending, with no call.
  bool call_if_resolved(GrpcStream& stream) {
    try {
      const std::vector<Address> addresses = resolver_.poll(stream.dialled);
      if (!addresses.empty()) call(stream, addresses);
      return !addresses.empty();
    } catch (const std::exception& error) {
      stream.status = {grpc::StatusCode::UNAVAILABLE, error.what()};
      stream.ending = true;
      return false;
    }
  }

  void call_those_resolved() {
    for (const Connection connection : std::exchange(unresolved_, {})) {
      GrpcStream& stream = *streams_.at(connection);
      if (stream.ending) {
        finish(stream);
      } else if (!call_if_resolved(stream)) {
        unresolved_.push_back(connection);
      }
    }
  }

  // Each try has a channel of its own, so gRPC's backoff never delays it.
  void call(GrpcStream& stream, const std::vector<Address>& addresses) {
    grpc::ChannelArguments arguments;
    for (const auto& [name, value] : kBothEnds) arguments.SetInt(name, value);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    stream.queue_text(stream.proof.greet());
    stream.client_context = std::make_unique<grpc::ClientContext>();
    stream.dialled_with_tls = security_.dials_with_tls(
        stream.dialled, std::ranges::all_of(addresses, &Address::is_loopback));
    const auto credentials =
        stream.dialled_with_tls
            ? security_.tls_for_dialling(stream.dialled, arguments, *stream.client_context)
            : grpc::InsecureChannelCredentials();
    stream.channel = grpc::CreateCustomChannel(target_of(addresses), credentials, arguments);
    stream.client = grpc::GenericStub(stream.channel)
                        .PrepareCall(stream.client_context.get(), kMethod, queue_.get());
    stream.client->StartCall(stream.begin(GrpcStream::kStart));
  }

  void transmit(Connection connection, const Packet& packet) override {
    const auto at = streams_.find(connection);
    if (at == streams_.end() || at->second->ending) return;
    GrpcStream& stream = *at->second;
    traffic_.sent += stream.queue(packet);
    stream.write_next();
  }

  void hang_up(Connection connection) override {
    if (const auto at = streams_.find(connection); at != streams_.end()) at->second->cancel();
  }

  void on_started(GrpcStream& stream) {
    stream.started = true;
    if (stream.server && !stopping_) {
      await_call();
      // A probe cannot present the token, and learns only that a pserver is here.
      const std::string& method = stream.server_context->method();
      if (method.starts_with(kHealthService)) {
        stream.is_health_check = true;
        stream.status = {grpc::StatusCode::UNIMPLEMENTED, "only Check is served"};
        stream.ending = method != kHealthCheck;
      } else {
        stream.status = security_.admit(*stream.server_context, on_loopback_);
        stream.ending = !stream.status.ok();
        link_manager_.on_accepted(stream.connection);
      }
    }
    stream.read_next();
    stream.write_next();
  }

  void refuse(GrpcStream& stream, grpc::Status told, const std::string& reason) {
    stream.status = std::move(told);
    link_manager_.on_broken(stream.connection, Breakage::kFinal, reason);
    stream.client ? stream.cancel() : void(stream.ending = true);
  }

  void take_proof(GrpcStream& stream) {
    try {
      grpc::Slice message;
      std::ignore = stream.incoming.DumpToSingleSlice(&message);  // or it is empty, and wrong
      const std::string binding = stream.server ? security_.binding_of(*stream.server_context)
                                  : stream.dialled_with_tls
                                      ? GrpcSecurity::binding_of(*stream.client_context)
                                      : "";
      const std::string answer = stream.proof.answer(
          {reinterpret_cast<const char*>(message.begin()), message.size()}, binding);
      if (!answer.empty()) stream.queue_text(answer);
    } catch (const Error& error) {
      refuse(stream, {grpc::StatusCode::UNAUTHENTICATED, error.what()}, error.what());
      return;
    }
    if (stream.proof.is_done()) {
      std::ranges::move(std::exchange(stream.withheld, {}), std::back_inserter(stream.unwritten));
    }
    stream.read_next();
    stream.write_next();
  }

  void on_read(GrpcStream& stream) {
    if (stream.ending) return;
    if (!stream.proof.is_done()) {
      take_proof(stream);
      return;
    }
    const auto slices = std::make_shared<std::vector<grpc::Slice>>();
    std::vector<Packet> packets;
    try {
      if (!stream.incoming.Dump(slices.get()).ok()) fail("it is empty");
      for (const grpc::Slice& slice : *slices) {
        traffic_.received += static_cast<int64_t>(slice.size());
        stream.decoder.decode(std::as_bytes(std::span(slice.begin(), slice.size())), packets,
                              slices);
      }
    } catch (const std::exception& error) {
      refuse(stream,
             {grpc::StatusCode::INVALID_ARGUMENT,
              fmt::format("got a message that it cannot take: {}", error.what())},
             fmt::format("sent a message that cannot be taken: {}", error.what()));
      return;
    }
    link_manager_.on_heard(stream.connection);
    for (const Packet& packet : packets) link_manager_.on_packet(stream.connection, packet);
    stream.read_next();
  }

  void on_completed(const GrpcStream::Tag& tag, bool ok) {
    GrpcStream& stream = *tag.stream;
    --stream.unfinished;
    if (tag.operation == GrpcStream::kWrite) stream.writing = false;
    if (!ok) {
      stream.ending = true;
    } else if (tag.operation == GrpcStream::kStart) {
      on_started(stream);
    } else if (tag.operation == GrpcStream::kRead) {
      stream.is_health_check ? stream.answer_health_check() : on_read(stream);
    } else if (tag.operation == GrpcStream::kWrite) {
      stream.write_next();
    }
    if (stream.ending && stream.unfinished == 0) finish(stream);
  }

  void finish(GrpcStream& stream) {
    if (!std::exchange(stream.finishing, true) && (stream.client || stream.started)) {
      void* tag = stream.begin(GrpcStream::kFinish);
      stream.client ? stream.client->Finish(&stream.status, tag)
                    : stream.server->Finish(stream.status, tag);
      return;
    }
    std::string reason = stream.status.error_message();
    const std::string refusal = stream.status.error_code() == grpc::StatusCode::INVALID_ARGUMENT
                                    ? reason
                                    : security_.refusal_in(stream.dialled, stream.status);
    // What follows the last colon is the cause; the rest is gRPC's account of its own tries.
    const size_t colon = stream.client ? reason.rfind(": ") : std::string::npos;
    if (colon != std::string::npos) reason.erase(0, colon + 2);
    if (reason.empty()) reason = "the connection broke";
    const Connection connection = stream.connection;
    streams_.erase(connection);
    // gRPC has one code for all failures to connect, and the system's error only as text.
    const bool no_listener = reason.find(std::strerror(ECONNREFUSED)) != std::string::npos;
    refusal.empty()
        ? link_manager_.on_broken(connection,
                                  no_listener ? Breakage::kNoListener : Breakage::kPassing, reason)
        : link_manager_.on_broken(connection, Breakage::kFinal, refusal);
  }

  void poll() {
    Seconds clock = 0;
    Seconds looked_at = now();
    while (true) {
      void* tag = nullptr;
      bool ok = false;
      const auto status = queue_->AsyncNext(
          &tag, &ok,
          gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                       gpr_time_from_millis(static_cast<int64_t>(kTick * 500), GPR_TIMESPAN)));
      if (status == grpc::CompletionQueue::SHUTDOWN) return;
      std::unique_lock lock(mutex_);
      if (status == grpc::CompletionQueue::GOT_EVENT)
        on_completed(*static_cast<GrpcStream::Tag*>(tag), ok);
      call_those_resolved();
      if (const Seconds stride = now() - looked_at; stride >= kTick / 4 && !stopping_) {
        looked_at += stride;
        link_manager_.tick(clock += std::min(stride, kLongestStride));
      }
      std::vector<LinkEvent> events = std::exchange(arrived_, {});
      lock.unlock();
      // Outside the lock, which the thread that this wakes will want at once.
      for (LinkEvent& event : events) deliver(std::move(event));
      polled_.notify_all();
    }
  }

  Running* running_;  // first, since the others use OpenSSL
  GrpcOptions options_;
  GrpcSecurity security_;
  std::string address_;
  bool on_loopback_ = false;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::CompletionQueue> queue_;
  grpc::ServerCompletionQueue* server_queue_ = nullptr;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Acceptor> acceptor_;

  std::mutex mutex_;
  std::condition_variable polled_;
  LinkManager link_manager_;
  std::vector<LinkEvent> arrived_;
  std::map<Connection, std::unique_ptr<GrpcStream>> streams_;
  Resolver resolver_;
  std::vector<Connection> unresolved_;
  Connection last_connection_ = 0;
  Traffic traffic_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<RealNetwork> make_grpc_network(const GrpcOptions& options) {
  static const OwningProcess first_user;
  if (first_user.is_another()) {
    fail("gRPC cannot be used after a fork: start this process by spawn or exec instead");
  }
  // Debian builds Abseil with a debugging aid that walks a graph of all locks at each of gRPC's.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  let_malloc_keep_buffers();
  return std::make_unique<GrpcNetwork>(options);
}

}  // namespace cleave
