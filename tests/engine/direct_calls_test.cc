#include <gtest/gtest.h>

#include "engine/job/pserver_thread.h"
#include "rpc/transport/in_process.h"

namespace cleave {
namespace {

// The pserver has no plan, so it refuses every exchange. That is answer enough.
class DirectCalls : public testing::Test {
 protected:
  static Message request(uint64_t id) {
    Message message;
    message.header.mutable_request()->set_id(id);
    return message;
  }
  void say_hello(uint64_t id) {
    Message message = request(id);
    wire::Hello& hello = *message.header.mutable_request()->mutable_hello();
    hello.set_trainers(1);
    hello.set_pservers(1);
    network_->send(link_, std::move(message));
  }
  void ask_status(uint64_t id) {
    Message message = request(id);
    message.header.mutable_request()->mutable_status();
    network_->send(link_, std::move(message));
  }
  void exchange(uint64_t id) {
    Message message = request(id);
    message.header.mutable_request()->mutable_exchange();
    network_->send(link_, std::move(message));
  }
  // 0 for anything but a reply.
  uint64_t next_reply(Seconds patience) {
    const std::optional<LinkEvent> event = network_->next(patience);
    return event && event->message ? event->message->header.reply().id() : 0;
  }

 private:
  InProcessHub hub_;
  PserverThread pserver_{hub_.attach("pserver"), PserverOptions{.embedded = true}};
  std::unique_ptr<RealNetwork> network_ =
      hub_.attach("trainer", nullptr, std::bind_front(&PserverThread::handle_here, &pserver_));
  Link link_ = network_->connect("pserver");
};

TEST_F(DirectCalls, NeverOvertakeAMessageThatWaitsForThePserversThread) {
  for (uint64_t id = 1; id < 2000; id += 2) {
    id == 1 ? say_hello(id) : ask_status(id);
    exchange(id + 1);
    ASSERT_EQ(next_reply(30), id);
    ASSERT_EQ(next_reply(30), id + 1);
  }
}

}  // namespace
}  // namespace cleave
