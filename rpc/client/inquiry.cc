#include "rpc/client/inquiry.h"

#include "framework/base/error.h"
#include "framework/runtime/interrupt.h"

namespace cleave {
namespace {

wire::Reply inquire(Network& network, const std::string& address, const Message& request,
                    Seconds patience) {
  const Link link = network.connect(address);
  network.send(link, request);
  for (const Seconds deadline = network.now() + patience; network.now() < deadline;) {
    check_interrupt();
    const std::optional<LinkEvent> event = network.next(kTick);
    if (!event || event->link != link) continue;
    if (!event->message) fail("the pserver at {} {}", address, event->reason);
    network.close(link);
    const wire::Header& header = event->message->header;
    if (header.has_failure()) fail("the job has failed: {}", header.failure());
    return header.reply();
  }
  const LinkHealth health = network.health(link);
  if (health.connected) fail("the pserver at {} is alive, but too busy to answer", address);
  fail("no pserver answers at {}{}{}", address, health.last_error.empty() ? "" : ": ",
       health.last_error);
}

}  // namespace

std::string ask_status(Network& network, const std::string& address, Seconds patience) {
  Message request;
  request.as_request().mutable_status();
  return inquire(network, address, request, patience).report().text();
}

std::string ask_to_resize(Network& network, const std::string& address, const wire::Resize& resize,
                          Seconds patience) {
  Message request;
  *request.as_request().mutable_resize() = resize;
  wire::Reply reply = inquire(network, address, request, patience);
  // The coordinator can move meanwhile.
  for (int tries = 0; !reply.located().addresses().empty() && tries < 3; ++tries)
    reply = inquire(network, std::string(reply.located().addresses(0)), request, patience);
  if (reply.status() != wire::OK) fail("cannot resize the job: {}", reply.error());
  if (!reply.has_report()) fail("cannot resize the job while pserver 0 moves: try again");
  return reply.report().text();
}

}  // namespace cleave
