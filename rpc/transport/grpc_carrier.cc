#include "rpc/transport/grpc_carrier.h"

#include <absl/synchronization/mutex.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <map>
#include <thread>

#include "framework/base/error.h"
#include "rpc/transport/acceptor.h"
#include "rpc/transport/grpc_security.h"
#include "rpc/transport/grpc_stream.h"

namespace cleave {
namespace {

constexpr const char* kMethod = "/cleave.Pserver/Link";
constexpr std::string_view kHealthService = "/grpc.health.v1.Health/";
constexpr std::string_view kHealthCheck = "/grpc.health.v1.Health/Check";
constexpr int kMaxPieceBytes = kWirePieceBytes + kMaxHeaderBytes + 1024;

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

}  // namespace

// gRPC starts only when it is first needed, which in a trainer on the pservers' host is never.
class GrpcCarrier::Streams {
 public:
  Streams(const NetworkOptions& options, std::span<const std::string> keys, CarrierEvents& events,
          HasShortcut has_shortcut)
      : readers_wanted_(options.readers),
        keys_(keys),
        events_(&events),
        has_shortcut_(std::move(has_shortcut)),
        security_(options) {
    // Debian builds Abseil with a debugging aid that walks a graph of all locks at each of gRPC's.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    let_malloc_keep_buffers();
  }
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  ~Streams() {
    acceptor_.reset();
    Lock lock(mutex_);
    stopping_ = true;
    auto streams = streams_;
    lock.unlock();
    for (const auto& [address, stream] : std::exchange(streams, {})) stream->cancel();
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    lock.lock();
    has_finished_.wait(lock, [&] { return streams_.empty(); });
    lock.unlock();
    if (queue_) queue_->Shutdown();
    for (std::thread& reader : readers_) reader.join();
    server_.reset();
  }

  void listen(std::vector<Socket> sockets, bool on_loopback) {
    using Entrance = grpc::experimental::ExternalConnectionAcceptor;
    const Lock lock(mutex_);
    on_loopback_ = on_loopback;
    grpc::ServerBuilder builder;
    const auto add_entrance = [&](const auto& credentials) -> std::shared_ptr<Entrance> {
      return builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    };
    const auto plain = add_entrance(grpc::InsecureServerCredentials());
    const auto tls = add_entrance(security_.tls_for_listening());
    for (const auto& [name, value] : kBothEnds) builder.AddChannelArgument(name, value);
    builder.RegisterAsyncGenericService(&service_.emplace());
    std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
    server_queue_ = queue.get();
    server_ = builder.BuildAndStart();
    start(std::move(queue));
    if (!server_) fail("cannot listen: gRPC did not start");
    await_call();
    acceptor_.emplace(std::move(sockets), [plain, tls](Socket connection, bool is_tls) {
      Entrance::NewConnectionParameters parameters;
      parameters.fd = connection.release();
      (is_tls ? tls : plain)->HandleNewConnection(&parameters);
    });
  }

  // Each try has a channel of its own, so gRPC's backoff never delays it.
  std::shared_ptr<Channel> dial(Connection connection, const std::string& name,
                                std::vector<Address> addresses) {
    const Lock lock(mutex_);
    if (stopping_) fail("this process is ending");
    if (!queue_) start(std::make_unique<grpc::CompletionQueue>());
    grpc::ChannelArguments arguments;
    for (const auto& [key, value] : kBothEnds) arguments.SetInt(key, value);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    const auto stream = std::make_shared<GrpcStream>(keys_);
    stream->connection = connection;
    stream->dialled = name;
    stream->addresses = std::move(addresses);
    stream->queue_text(stream->proof.greet());
    stream->client_context = std::make_unique<grpc::ClientContext>();
    stream->dialled_with_tls = security_.dials_with_tls(
        name, std::ranges::all_of(stream->addresses, &Address::is_loopback));
    const auto credentials =
        stream->dialled_with_tls
            ? security_.tls_for_dialling(name, arguments, *stream->client_context)
            : grpc::InsecureChannelCredentials();
    stream->channel =
        grpc::CreateCustomChannel(target_of(stream->addresses), credentials, arguments);
    stream->client = grpc::GenericStub(stream->channel)
                         .PrepareCall(stream->client_context.get(), kMethod, queue_.get());
    streams_[stream.get()] = stream;
    stream->client->StartCall(stream->begin(GrpcStream::kStart));
    return stream;
  }

  void catch_up() {
    for (const Lock lock(mutex_); const auto& [address, stream] : streams_) {
      if (const Lock own(stream->mutex, std::try_to_lock); own) stream->resume_reading();
    }
    void* tag = nullptr;
    bool ok = false;
    while (working_ > 0 && queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                               grpc::CompletionQueue::GOT_EVENT) {
      on_completed(*static_cast<GrpcStream::Tag*>(tag), ok, false);
    }
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void start(std::unique_ptr<grpc::CompletionQueue> queue) {
    queue_ = std::move(queue);
    while (std::ssize(readers_) < readers_wanted_) {
      readers_.emplace_back([this] {
        void* tag = nullptr;
        for (bool ok = false; queue_->Next(&tag, &ok);) {
          ++working_;
          on_completed(*static_cast<GrpcStream::Tag*>(tag), ok, true);
          --working_;
        }
      });
    }
  }

  // With the lock.
  void await_call() {
    const auto stream = std::make_shared<GrpcStream>(keys_);
    streams_[stream.get()] = stream;
    stream->server_context = std::make_unique<grpc::GenericServerContext>();
    stream->server =
        std::make_unique<grpc::GenericServerAsyncReaderWriter>(stream->server_context.get());
    service_->RequestCall(stream->server_context.get(), stream->server.get(), server_queue_,
                          server_queue_, stream->begin(GrpcStream::kStart));
  }

  void on_started(GrpcStream& stream) {
    Lock lock(mutex_);
    const bool stops = stopping_;
    if (stream.server && !stops) await_call();
    const std::shared_ptr<GrpcStream> shared = streams_.at(&stream);
    lock.unlock();
    // A probe cannot present the token, and learns only that a pserver is here.
    const std::string method = stream.server ? stream.server_context->method() : "";
    const bool is_probe = method.starts_with(kHealthService);
    if (stream.server && !is_probe && !stops) stream.connection = events_->on_accepted(shared);
    // The listener may have come up between the look for a shortcut and this call.
    const bool is_needless = stream.client && has_shortcut_(stream.addresses);

    const std::scoped_lock own(stream.mutex);
    stream.started = true;
    if (stops || is_needless) return stream.end();
    if (is_probe) {
      stream.is_health_check = true;
      stream.status = {grpc::StatusCode::UNIMPLEMENTED, "only Check is served"};
      stream.ending |= method != kHealthCheck;
    } else if (stream.server) {
      stream.status = security_.admit(*stream.server_context, on_loopback_);
      stream.ending |= !stream.status.ok();
    }
    stream.read_next();
    stream.write_next();
  }

  void refuse(GrpcStream& stream, grpc::Status told, const std::string& reason) {
    Lock own(stream.mutex);
    stream.status = std::move(told);
    stream.client ? stream.end() : void(stream.ending = true);
    own.unlock();
    events_->on_broken(stream.connection, Breakage::kFinal, reason);
  }

  // With the stream's lock.
  void take_proof(GrpcStream& stream) {
    grpc::Slice message;
    std::ignore = stream.incoming.DumpToSingleSlice(&message);  // or it is empty, and wrong
    const std::string binding = stream.server ? security_.binding_of(*stream.server_context)
                                : stream.dialled_with_tls
                                    ? GrpcSecurity::binding_of(*stream.client_context)
                                    : "";
    const std::string answer = stream.proof.answer(
        {reinterpret_cast<const char*>(message.begin()), message.size()}, binding);
    if (!answer.empty()) stream.queue_text(answer);
    if (stream.proof.is_done()) {
      std::ranges::move(std::exchange(stream.withheld, {}), std::back_inserter(stream.unwritten));
    }
    stream.read_next();
    stream.write_next();
  }

  void on_read(GrpcStream& stream, bool can_work) {
    try {
      const std::scoped_lock own(stream.mutex);
      if (stream.is_health_check) return stream.answer_health_check();
      if (stream.ending) return;
      if (!stream.proof.is_done()) return take_proof(stream);
      stream.has_sent = false;
    } catch (const Error& error) {
      return refuse(stream, {grpc::StatusCode::UNAUTHENTICATED, error.what()}, error.what());
    }
    const auto slices = std::make_shared<std::vector<grpc::Slice>>();
    std::vector<Packet> packets;
    const size_t bytes = stream.incoming.Length();
    try {
      if (!stream.incoming.Dump(slices.get()).ok()) fail("it is empty");
      for (const grpc::Slice& slice : *slices) {
        stream.decoder.decode(std::as_bytes(std::span(slice.begin(), slice.size())), packets,
                              slices);
      }
    } catch (const std::exception& error) {
      return refuse(stream,
                    {grpc::StatusCode::INVALID_ARGUMENT,
                     fmt::format("got a message that it cannot take: {}", error.what())},
                    fmt::format("sent a message that cannot be taken: {}", error.what()));
    }
    events_->on_received(stream.connection, packets, bytes);
    // Before any long work, during which this peer's heartbeats must be read.
    Lock own(stream.mutex);
    stream.read_after(packets);
    own.unlock();
    packets.clear();
    events_->pass_on(can_work);
  }

  void on_completed(const GrpcStream::Tag& tag, bool ok, bool can_work) {
    GrpcStream& stream = *tag.stream;
    if (ok && tag.operation == GrpcStream::kStart) on_started(stream);
    if (ok && tag.operation == GrpcStream::kRead) on_read(stream, can_work);
    Lock own(stream.mutex);
    --stream.unfinished;
    if (tag.operation == GrpcStream::kWrite && !ok && stream.client) {
      // The status comes only after all that the peer has sent, so a read must end the stream.
      stream.resume_reading();
    } else if (!ok) {
      stream.ending = true;
    } else if (tag.operation == GrpcStream::kWrite) {
      stream.writing = false;
      stream.write_next();
    }
    if (!stream.ending || stream.unfinished > 0) return;
    if (!std::exchange(stream.finishing, true) && (stream.client || stream.started)) {
      void* last = stream.begin(GrpcStream::kFinish);
      stream.client ? stream.client->Finish(&stream.status, last)
                    : stream.server->Finish(stream.status, last);
      return;
    }
    own.unlock();
    forget(stream);
  }

  void forget(GrpcStream& stream) {
    std::string reason = stream.status.error_message();
    Lock lock(mutex_);
    const std::string refusal = stream.status.error_code() == grpc::StatusCode::INVALID_ARGUMENT
                                    ? reason
                                    : security_.refusal_in(stream.dialled, stream.status);
    lock.unlock();
    // What follows the last colon is the cause; the rest is gRPC's account of its own tries.
    const size_t colon = stream.client ? reason.rfind(": ") : std::string::npos;
    if (colon != std::string::npos) reason.erase(0, colon + 2);
    if (reason.empty()) reason = "the connection broke";
    // gRPC has one code for all failures to connect, and the system's error only as text.
    const bool no_listener = reason.find(std::strerror(ECONNREFUSED)) != std::string::npos;
    refusal.empty()
        ? events_->on_broken(stream.connection,
                             no_listener ? Breakage::kNoListener : Breakage::kPassing, reason)
        : events_->on_broken(stream.connection, Breakage::kFinal, refusal);
    lock.lock();
    streams_.erase(&stream);
    has_finished_.notify_all();
  }

  int readers_wanted_;
  std::span<const std::string> keys_;
  CarrierEvents* events_;
  HasShortcut has_shortcut_;
  std::atomic<int> working_ = 0;  // readers that are not waiting for gRPC

  std::mutex mutex_;
  std::condition_variable has_finished_;
  GrpcSecurity security_;
  bool on_loopback_ = false;
  std::optional<grpc::AsyncGenericService> service_;
  std::unique_ptr<grpc::CompletionQueue> queue_;
  grpc::ServerCompletionQueue* server_queue_ = nullptr;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Acceptor> acceptor_;
  std::map<const GrpcStream*, std::shared_ptr<GrpcStream>> streams_;
  bool stopping_ = false;
  std::vector<std::thread> readers_;
};

GrpcCarrier::GrpcCarrier(const NetworkOptions& options, std::span<const std::string> keys,
                         CarrierEvents& events, HasShortcut has_shortcut)
    : streams_(std::make_unique<Streams>(options, keys, events, std::move(has_shortcut))) {}

GrpcCarrier::~GrpcCarrier() = default;

void GrpcCarrier::outlive_the_process() {
  if (grpc_is_initialized() != 0) grpc_init();
}

void GrpcCarrier::listen(std::vector<Socket> sockets, bool on_loopback) {
  streams_->listen(std::move(sockets), on_loopback);
}

std::shared_ptr<Channel> GrpcCarrier::dial(Connection connection, const std::string& name,
                                           std::vector<Address> addresses) {
  return streams_->dial(connection, name, std::move(addresses));
}

void GrpcCarrier::catch_up() { streams_->catch_up(); }

}  // namespace cleave
