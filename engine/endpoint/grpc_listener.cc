#include "engine/endpoint/grpc_listener.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/resource_quota.h>

#include <list>

#include "engine/endpoint/grpc_methods.h"

namespace cleave::endpoint {
namespace {

grpc::StatusCode code_of(Status status) {
  switch (status) {
    case Status::kBadRequest:
      return grpc::StatusCode::INVALID_ARGUMENT;
    case Status::kUnauthorized:
      return grpc::StatusCode::UNAUTHENTICATED;
    case Status::kNotFound:
      return grpc::StatusCode::NOT_FOUND;
    case Status::kWrongMethod:
      return grpc::StatusCode::UNIMPLEMENTED;
    case Status::kTooLarge:
      return grpc::StatusCode::RESOURCE_EXHAUSTED;
    case Status::kUnavailable:
      return grpc::StatusCode::UNAVAILABLE;
    default:
      return grpc::StatusCode::INTERNAL;
  }
}

// For all connections, and the messages that are arriving on them.
size_t buffer_bytes_for(const ModelServerOptions& options) {
  constexpr int64_t kLeastBytes = 64 << 20;
  constexpr int64_t kConnectionBytes = 32 << 10;
  constexpr int64_t kLargestMessages = 8;
  return kLeastBytes + (kConnectionBytes * options.max_connections) +
         (kLargestMessages * options.max_bytes);
}

// One call, which has one operation under way at a time and is that operation's tag.
class UnaryCall {
 public:
  explicit UnaryCall(Service& service) : service_(service) {}

  void await(grpc::AsyncGenericService& calls, grpc::ServerCompletionQueue& queue) {
    calls.RequestCall(&context_, &stream_, &queue, &queue, this);
  }
  [[nodiscard]] bool is_awaited() const { return phase_ == Phase::kAwaited; }

  // Its operation has ended. False if that was the last.
  bool go_on(bool ok) {
    if (phase_ == Phase::kAnswering || (is_awaited() && !ok)) return false;
    try {
      is_awaited() ? start() : on_message(ok);
    } catch (const std::exception&) {
      finish(current_refusal());
    }
    return true;
  }

  void end_if_slow(Clock::time_point now) {
    if (phase_ == Phase::kReading && now > since_ + duration_of(service_.options.timeout_seconds))
      context_.TryCancel();
  }

  std::list<UnaryCall>::iterator place;

 private:
  enum class Phase : uint8_t { kAwaited, kReading, kAnswering };

  void start() {
    const auto token = context_.client_metadata().find("authorization");
    method_ = find_method(service_, context_.method(),
                          token == context_.client_metadata().end()
                              ? std::string_view()
                              : std::string_view(token->second.data(), token->second.size()));
    if (!method_.answer) {
      refuse(Status::kWrongMethod, "there is no method {}", data::shown(context_.method()));
    }
    // These need no token, so their callers must not be able to make the server hold a message.
    if (!method_.needs_message) return on_message(true);
    // A message's size is not known until it has been read.
    if (method_.is_for_a_worker) ticket_ = service_.workers.admit();
    phase_ = Phase::kReading;
    since_ = Clock::now();
    stream_.Read(&message_, this);
  }

  void on_message(bool has_come) {
    if (!has_come) refuse(Status::kBadRequest, "the call has no message, or one that is too large");
    phase_ = Phase::kAnswering;
    since_ = Clock::now();
    method_.is_for_a_worker ? service_.workers.run([this] { answer(); }) : answer();
  }

  // The call may be gone as soon as its last operation has begun.
  void answer() {
    grpc::Slice reply;
    try {
      grpc::Slice bytes;
      std::ignore = message_.DumpToSingleSlice(&bytes);  // or it is empty
      message_.Clear();
      reply = grpc::Slice(
          method_.answer({reinterpret_cast<const char*>(bytes.begin()), bytes.size()}, since_));
    } catch (const std::exception&) {
      return finish(current_refusal());
    }
    leave(Status::kOk);
    stream_.WriteAndFinish(grpc::ByteBuffer(&reply, 1), {}, grpc::Status::OK, this);
  }

  void finish(const Refusal& refusal) {
    // A worker must not write what the queue's thread reads meanwhile.
    if (phase_ != Phase::kAnswering) phase_ = Phase::kAnswering;
    leave(refusal.status);
    stream_.Finish({code_of(refusal.status), refusal.what()}, this);
  }

  void leave(Status status) {
    ticket_.reset();
    service_.metrics.count_request(Protocol::kGrpc, status);
  }

  Service& service_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Phase phase_ = Phase::kAwaited;
  Clock::time_point since_;
  GrpcMethod method_;
  Workers::Ticket ticket_;
  grpc::ByteBuffer message_;
};

}  // namespace

class GrpcListener::Calls {
 public:
  explicit Calls(Service& service) : service_(service) {
    constexpr int kLongestIdleMilliseconds = 11 * 60 * 1000;
    // Debian builds Abseil with a debugging aid that walks a graph of all locks at each of gRPC's.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    grpc::ServerBuilder builder;
    entrance_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        grpc::InsecureServerCredentials());
    builder.SetMaxReceiveMessageSize(static_cast<int>(service.limits.bytes));
    // gRPC checks that size only once it holds the whole message.
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(buffer_bytes_for(service.options)));
    // A message would be unpacked before its size is checked.
    for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP})
      builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
    // Above the limit of requests, so that a client hears of that instead of queueing its calls.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                               std::min(service.options.max_requests, INT_MAX / 4) * 2 + 8);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kLongestIdleMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    builder.RegisterAsyncGenericService(&generic_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) fail("cannot listen: gRPC did not start");
    await_call();
    thread_ = std::thread([this] { run(); });
  }
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;

  ~Calls() {
    server_->Shutdown(std::chrono::system_clock::now() + kTimeToFinish);
    thread_.join();
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
    }
    server_.reset();
  }

  void take(Socket connection) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
    parameters.fd = connection.release();
    entrance_->HandleNewConnection(&parameters);
  }

 private:
  void await_call() {
    UnaryCall& call = calls_.emplace_front(service_);
    call.place = calls_.begin();
    call.await(generic_, *queue_);
  }

  // There is a call that is awaited until the server shuts down.
  void run() {
    constexpr std::chrono::milliseconds kTick(250);
    for (Clock::time_point looked = Clock::now(); !calls_.empty();) {
      void* tag = nullptr;
      bool ok = false;
      if (queue_->AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kTick) ==
          grpc::CompletionQueue::GOT_EVENT) {
        UnaryCall& call = *static_cast<UnaryCall*>(tag);
        if (call.is_awaited() && ok) await_call();
        if (!call.go_on(ok)) calls_.erase(call.place);
      }
      if (Clock::now() < looked + kTick) continue;
      looked = Clock::now();
      for (UnaryCall& call : calls_) call.end_if_slow(looked);
    }
    // gRPC would wait for each idle client to take notice of the end.
    std::this_thread::sleep_for(kTick / 5);
    grpc_server_cancel_all_calls(server_->c_server());
  }

  Service& service_;
  grpc::AsyncGenericService generic_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> entrance_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::list<UnaryCall> calls_;  // only the thread's
  std::thread thread_;
};

GrpcListener::GrpcListener(Service& service) : calls_(std::make_unique<Calls>(service)) {}
GrpcListener::~GrpcListener() = default;

void GrpcListener::take(Socket connection) { calls_->take(std::move(connection)); }

}  // namespace cleave::endpoint
