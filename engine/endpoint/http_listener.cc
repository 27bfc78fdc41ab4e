#include "engine/endpoint/http_listener.h"

#include <sys/resource.h>
#include <sys/stat.h>

// Before Asio, which needs it and does not include it.
#include <utility>
//
#define BOOST_BEAST_USE_STD_STRING_VIEW
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <list>

#include "engine/endpoint/http_routes.h"
#include "framework/base/log.h"

namespace cleave::endpoint {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using Tcp = asio::ip::tcp;
using TcpSocket = asio::basic_stream_socket<Tcp, asio::io_context::executor_type>;

constexpr uint32_t kMostHeaderBytes = 16 << 10;
constexpr size_t kBufferBytes = 64 << 10;
// A larger body takes its place among the requests under way before it is read, which bounds their
// memory. A smaller one takes it afterwards, so that slow senders keep no one out.
constexpr uint64_t kSmallBodyBytes = 64 << 10;
// Longer than load balancers keep an idle connection, so that they are the ones to close it.
constexpr std::chrono::minutes kLongestIdle(11);
// For a request that was already on its way when the server began to stop.
constexpr std::chrono::milliseconds kLastIdle(300);
constexpr std::chrono::seconds kLongestDiscarding(2);
constexpr std::chrono::milliseconds kTick(100);

// One client's connection. All but the work of a route runs on the loop's thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(TcpSocket socket, Service& service, const std::function<void(Socket)>& hand_over)
      : socket_(std::move(socket)), service_(service), hand_over_(hand_over) {}

  void start() {
    enter(Phase::kIdle, timeout());
    buffer_.reserve(kMostHeaderBytes);
    socket_.async_receive(buffer_.prepare(kHttp2.size()), Tcp::socket::message_peek,
                          then(&Connection::on_first_bytes));
  }

  void on_tick(Clock::time_point now, std::optional<Clock::time_point> stopped) {
    if (phase_ == Phase::kWorking) return;
    const Clock::duration grace =
        phase_ == Phase::kIdle ? Clock::duration(kLastIdle) : Clock::duration(kTimeToFinish);
    if (now < deadline_ && (!stopped || now < std::max(*stopped, since_) + grace)) return;
    error_code ignored;
    // A read that is cancelled still gets its answer.
    phase_ == Phase::kReading ? socket_.cancel(ignored) : socket_.close(ignored);
  }

 private:
  enum class Phase : uint8_t { kIdle, kReading, kWorking, kWriting };
  using Step = void (Connection::*)(error_code, size_t);

  // One type for all handlers, so that Beast's templates are compiled once.
  struct Handler {
    void operator()(error_code error, size_t bytes) const { (self.get()->*step)(error, bytes); }

    std::shared_ptr<Connection> self;
    Step step;
  };

  static constexpr std::string_view kHttp2 = "PRI ";

  Handler then(Step step) { return {shared_from_this(), step}; }
  [[nodiscard]] Clock::duration timeout() const {
    return duration_of(service_.options.timeout_seconds);
  }

  void enter(Phase phase, Clock::duration longest) {
    phase_ = phase;
    since_ = Clock::now();
    deadline_ = since_ + longest;
  }

  void on_first_bytes(error_code error, size_t bytes) {
    if (error) return;
    const auto* first = static_cast<const char*>(buffer_.prepare(kHttp2.size()).data());
    if (std::string_view(first, bytes) != kHttp2) return read_head({}, 0);
    const int descriptor = socket_.release(error);
    if (!error) hand_over_(Socket(descriptor));
  }

  void await_request() {
    if (buffer_.size() > 0) return read_head({}, 0);
    enter(Phase::kIdle, kLongestIdle);
    socket_.async_read_some(buffer_.prepare(buffer_.capacity()), then(&Connection::read_head));
  }

  void read_head(error_code error, size_t bytes) {
    if (error) return;
    buffer_.commit(bytes);
    enter(Phase::kReading, timeout());
    parser_.emplace();
    parser_->header_limit(kMostHeaderBytes);
    parser_->body_limit(service_.limits.bytes);
    http::async_read_header(socket_, buffer_, *parser_, then(&Connection::on_head));
  }

  void on_head(error_code error, size_t /*bytes*/) {
    if (error) return on_bad_read(error);
    const auto& request = parser_->get();
    try {
      route_ = find_route(
          service_, {request.method_string(), request.target(), request[http::field::authorization],
                     request[http::field::content_encoding], request[kJsonBytesHeader]});
      if (parser_->is_done()) return on_body({}, 0);
      if (!route_.is_for_a_worker) refuse(Status::kBadRequest, "this request cannot have a body");
      if (parser_->content_length().value_or(UINT64_MAX) > kSmallBodyBytes) {
        ticket_ = service_.workers.admit();
      }
    } catch (const std::exception&) {
      return send(reply_of(current_refusal()));
    }
    if (!boost::beast::iequals(request[http::field::expect], "100-continue")) {
      return read_body({}, 0);
    }
    response_ = {http::status::continue_, request.version()};
    http::async_write(socket_, response_, then(&Connection::read_body));
  }

  void read_body(error_code error, size_t /*bytes*/) {
    // Beast reads no more at a time than the buffer holds already.
    if (parser_->content_length().value_or(0) > buffer_.capacity()) buffer_.reserve(kBufferBytes);
    if (!error) http::async_read(socket_, buffer_, *parser_, then(&Connection::on_body));
  }

  void on_body(error_code error, size_t /*bytes*/) {
    if (error) return on_bad_read(error);
    enter(Phase::kWorking, {});
    if (!route_.is_for_a_worker) return send(answer());
    try {
      if (!ticket_) ticket_ = service_.workers.admit();
    } catch (const Refusal& refusal) {
      return send(reply_of(refusal));
    }
    service_.workers.run([self = shared_from_this()]() mutable {
      HttpReply reply = self->answer();
      // The worker keeps no reference, so that the connection ends on the loop's thread.
      const auto executor = self->socket_.get_executor();
      asio::post(executor, [self = std::move(self), reply = std::move(reply)]() mutable {
        self->send(std::move(reply));
      });
    });
  }

  HttpReply answer() {
    try {
      return route_.answer(parser_->get().body(), since_);
    } catch (const std::exception&) {
      return reply_of(current_refusal());
    }
  }

  void on_bad_read(error_code error) {
    const auto tell = [&](Status status, const std::string& why) { send(reply_of({status, why})); };
    if (error == http::error::body_limit) {
      tell(Status::kTooLarge,
           fmt::format("the request has more than {} bytes (--max-bytes)", service_.limits.bytes));
    } else if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      tell(Status::kHeadersTooLarge,
           fmt::format("the headers have more than {} bytes", kMostHeaderBytes));
    } else if (error == asio::error::operation_aborted) {
      tell(Status::kTooSlow, "the request took too long to arrive (--timeout-seconds)");
    } else if (error.category() == error_code(http::error::bad_method).category()) {
      tell(Status::kBadRequest, "this is not a whole request of HTTP/1: " + error.message());
    }
  }

  void send(HttpReply reply) {
    enter(Phase::kWriting, timeout());
    ticket_.reset();
    service_.metrics.count_request(Protocol::kHttp, reply.status);
    const auto& request = parser_->get();
    response_ = {static_cast<http::status>(reply.status), request.version()};
    response_.keep_alive(parser_->is_done() && parser_->keep_alive() && !service_.is_stopping);
    response_.set(http::field::content_type, reply.content_type);
    if (reply.json_bytes) response_.set(kJsonBytesHeader, std::to_string(*reply.json_bytes));
    if (reply.status == Status::kUnauthorized)
      response_.set(http::field::www_authenticate, "Bearer");
    if (reply.status == Status::kUnavailable) response_.set(http::field::retry_after, "1");
    if (reply.status == Status::kWrongMethod) {
      response_.set(http::field::allow, request.method() == http::verb::post ? "GET" : "POST");
    }
    response_.content_length(reply.body.size());
    if (request.method() != http::verb::head) response_.body() = std::move(reply.body);
    is_read_whole_ = parser_->is_done();
    parser_.reset();
    http::async_write(socket_, response_, then(&Connection::on_sent));
  }

  void on_sent(error_code error, size_t /*bytes*/) {
    const bool stays = response_.keep_alive();
    std::string().swap(response_.body());
    if (error) return;
    if (stays) return await_request();
    if (is_read_whole_ && buffer_.size() == 0) return;
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, error);
    enter(Phase::kWriting, kLongestDiscarding);
    buffer_.clear();
    discard({}, 0);
  }

  // To close with bytes unread would reset the connection, and the client could lose the answer.
  void discard(error_code error, size_t /*bytes*/) {
    if (!error) socket_.async_read_some(buffer_.prepare(kBufferBytes), then(&Connection::discard));
  }

  TcpSocket socket_;
  Service& service_;
  const std::function<void(Socket)>& hand_over_;
  Phase phase_ = Phase::kIdle;
  Clock::time_point since_;
  Clock::time_point deadline_;
  boost::beast::flat_buffer buffer_{kBufferBytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRoute route_;
  Workers::Ticket ticket_;
  http::response<http::string_body> response_;
  bool is_read_whole_ = false;
};

// Descriptors must be left for the files of new saves.
size_t most_connections(int wanted) {
  constexpr rlim_t kSpare = 256;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return std::min<rlim_t>(wanted, files.rlim_cur - std::min(kSpare, files.rlim_cur / 2));
}

ino_t inode_of(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

class HttpListener::Loop {
 public:
  Loop(Socket listening, Service& service, std::function<void(Socket)> hand_over)
      : service_(service),
        hand_over_([this, next = std::move(hand_over)](Socket socket) {
          handed_over_.emplace_back(socket.descriptor(), inode_of(socket.descriptor()));
          next(std::move(socket));
        }),
        most_connections_(most_connections(service.options.max_connections)) {
    // Asio uses the family only to open a socket, and not for one that it is given.
    acceptor_.assign(Tcp::v4(), listening.release());
    acceptor_.non_blocking(true);
    tick();
    thread_ = std::thread([this] { run(); });
  }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  ~Loop() {
    asio::post(context_, [this] {
      stopped_ = Clock::now();
      accept_all();
      acceptor_.close();
    });
    thread_.join();
  }

 private:
  void run() {
    while (!context_.stopped()) {
      try {
        context_.run();
      } catch (const std::exception& error) {
        log_line(LogLevel::kWarning,
                 fmt::format("the server drops a connection: {}", error.what()));
      }
    }
  }

  // It keeps the loop running, until the last connection of a stopping server has ended.
  void tick() {
    forget_closed();
    if (stopped_ && connections_.empty()) return;
    timer_.expires_after(kTick);
    timer_.async_wait([this](error_code) { tick(); });
    const Clock::time_point now = Clock::now();
    for (const auto& each : connections_) {
      if (const auto connection = each.lock()) connection->on_tick(now, stopped_);
    }
    if (!is_awaiting_ && !stopped_) accept_and_wait();
  }

  void forget_closed() {
    std::erase_if(connections_, [](const auto& each) { return each.expired(); });
    // gRPC does not tell when it closes one.
    std::erase_if(handed_over_,
                  [](const auto& each) { return inode_of(each.first) != each.second; });
  }

  // After a failure, such as for lack of descriptors, the next tick tries again.
  void accept_and_wait() {
    is_awaiting_ = false;
    if (!accept_all()) return;
    is_awaiting_ = true;
    acceptor_.async_wait(Tcp::acceptor::wait_read, [this](error_code) {
      if (!stopped_) accept_and_wait();
    });
  }

  bool accept_all() {
    while (true) {
      TcpSocket socket(context_);
      error_code error;
      std::ignore = acceptor_.accept(socket, error);
      if (error) return error == asio::error::would_block;
      std::ignore = socket.set_option(Tcp::no_delay(true), error);
      if (is_full()) forget_closed();
      if (is_full()) {
        turn_away(socket);
        continue;
      }
      const auto connection = std::make_shared<Connection>(std::move(socket), service_, hand_over_);
      connections_.push_back(connection);
      connection->start();
    }
  }

  [[nodiscard]] bool is_full() const {
    return connections_.size() + handed_over_.size() >= most_connections_;
  }

  // Without waiting for its request.
  void turn_away(TcpSocket& socket) {
    const HttpReply reply =
        reply_of({Status::kUnavailable,
                  fmt::format("the server has {} connections, its limit (--max-connections)",
                              most_connections_)});
    service_.metrics.count_request(Protocol::kHttp, reply.status);
    http::response<http::string_body> response(http::status::service_unavailable, 11, reply.body);
    response.set(http::field::content_type, reply.content_type);
    response.keep_alive(false);
    response.prepare_payload();
    error_code ignored;
    std::ignore = socket.non_blocking(true, ignored);
    http::write(socket, response, ignored);
  }

  Service& service_;
  std::function<void(Socket)> hand_over_;
  size_t most_connections_;
  asio::io_context context_{1};
  Tcp::acceptor acceptor_{context_};
  asio::steady_timer timer_{context_};
  bool is_awaiting_ = false;
  std::optional<Clock::time_point> stopped_;
  std::list<std::weak_ptr<Connection>> connections_;
  std::vector<std::pair<int, ino_t>> handed_over_;
  std::thread thread_;
};

HttpListener::HttpListener(Socket listening, Service& service,
                           std::function<void(Socket)> hand_over)
    : loop_(std::make_unique<Loop>(std::move(listening), service, std::move(hand_over))) {}

HttpListener::~HttpListener() = default;

}  // namespace cleave::endpoint
