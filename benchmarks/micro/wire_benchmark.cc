// Messages of one float32 tensor, whose size in bytes is the argument.
#include <benchmark/benchmark.h>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "rpc/transport/in_process.h"
#include "rpc/transport/socket_network.h"
#include "rpc/wire/codec.h"

namespace cleave {
namespace {

Message message_of(int64_t bytes) {
  Tensor rows;
  std::ranges::fill(rows.reset<float>({bytes / 64, 16}), 1.0F);
  Message message;
  message.header.mutable_request()->set_id(1);
  message.values.emplace_back(rows);
  return message;
}

void sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(64)->Arg(512 << 10)->Arg(16 << 20)->Unit(benchmark::kMicrosecond)->UseRealTime();
}

void wire_encode_and_decode(benchmark::State& state) {
  const Packet packet{.message = std::make_shared<Message>(message_of(state.range(0)))};
  Encoder encoder;
  Decoder decoder;
  std::vector<Packet> decoded;
  while (state.KeepRunning()) {
    decoded.clear();
    for (const Piece& piece : encoder.encode(packet)) {
      decoder.decode(std::as_bytes(std::span(piece.head)), decoded);
      for (const Piece::Chunk& chunk : piece.chunks) decoder.decode(chunk.bytes, decoded);
    }
  }
  state.SetBytesProcessed(state.iterations() * state.range(0));
}
BENCHMARK(wire_encode_and_decode)->Apply(sizes);

std::pair<Link, Message> receive(Network& network) {
  std::optional<LinkEvent> event = network.next(30);
  if (!event || !event->message) fail("no message came");
  return {event->link, std::move(*event->message)};
}

// Counts the bytes of both ways.
void echo(benchmark::State& state, Network& client, Network& server, const std::string& address) {
  const Message message = message_of(state.range(0));
  const Link link = client.connect(address);
  const auto round_trip = [&] {
    client.send(link, message);
    auto [back, arrived] = receive(server);
    server.send(back, std::move(arrived));
    receive(client);
  };
  round_trip();
  while (state.KeepRunning()) round_trip();
  state.SetBytesProcessed(2 * state.iterations() * state.range(0));
}

void wire_echo(benchmark::State& state, bool encrypt, bool shares) {
  const std::string token = unique_suffix();
  const auto server = make_socket_network({.listen = "127.0.0.1:0", .token = token});
  echo(state, *make_socket_network({.token = token, .encrypt = encrypt, .shared_memory = shares}),
       *server, server->address());
}
BENCHMARK_CAPTURE(wire_echo, shared_memory, false, true)->Apply(sizes);
BENCHMARK_CAPTURE(wire_echo, grpc, false, false)->Apply(sizes);
BENCHMARK_CAPTURE(wire_echo, tls, true, false)->Apply(sizes);

void wire_echo_in_process(benchmark::State& state) {
  InProcessHub hub;
  const auto server = hub.attach("server");
  echo(state, *hub.attach("client"), *server, "server");
}
BENCHMARK(wire_echo_in_process)->Arg(64);  // it copies nothing, so the size does not matter

}  // namespace
}  // namespace cleave
