// The first byte picks the plan, and whether two trainers have joined already. The rest is what
// a connection carries. Its packets go to a link manager, and their messages to a pserver, on the
// link that the sequence number picks.
#include <unistd.h>

#include "fuzz/fuzzer.h"
#include "rpc/link/link_manager.h"
#include "rpc/wire/codec.h"
#include "tests/rpc/pserver_bench.h"

namespace {

struct DeafWire final : cleave::Wire {
  cleave::Connection dial(const std::string& /*address*/) override { return 1; }
  void transmit(cleave::Connection /*connection*/, const cleave::Packet& /*packet*/) override {}
  void hang_up(cleave::Connection /*connection*/) override {}
};

void pass_through_link_manager(const std::vector<cleave::Packet>& packets, bool dials) {
  DeafWire wire;
  cleave::LinkManager link_manager(wire, 30, 0, [](const cleave::LinkEvent& /*event*/) {});
  dials ? void(link_manager.connect("there")) : link_manager.on_accepted(1);
  for (cleave::Seconds now = 0; const cleave::Packet& packet : packets) {
    link_manager.send(1, {});
    link_manager.on_packet(1, packet);
    link_manager.tick(now += 0.5);
  }
}

}  // namespace

// A message may ask for much memory, and must then be refused as on a small machine.
// LibFuzzer itself allocates 21 MB at once.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using cleave::PserverBench;
  static const std::array programs{PserverBench::make_program(cleave::Mode::kSync),
                                   PserverBench::make_program(cleave::Mode::kAsync),
                                   PserverBench::make_program(cleave::Mode::kSync, 10)};
  static const std::filesystem::path storage =
      std::filesystem::temp_directory_path() / fmt::format("cleave-message-fuzzer-{}", getpid());
  if (size == 0) return 0;

  std::vector<cleave::Packet> packets;
  cleave::accepts(
      [&] { cleave::Decoder().decode(std::as_bytes(std::span(data, size).subspan(1)), packets); });
  if (packets.empty()) return 0;

  for (const bool dials : {false, true}) pass_through_link_manager(packets, dials);

  PserverBench bench(programs.at(data[0] % programs.size()), storage);
  if (data[0] < 192) bench.admit_trainers();
  for (const cleave::Packet& packet : packets) {
    const cleave::Link link = 1 + (packet.control.sequence() % 3);
    if (packet.message) bench.tell(link, *packet.message);
    if (packet.control.close()) bench.pserver().handle({.link = link, .reason = "is dead"});
    bench.wait(link, 1);
  }
  std::filesystem::remove_all(storage);
  return 0;
}
