// Loads a program that save_model.py wrote, transpiles it, trains it with two trainers and two
// pservers over gRPC, and serves the checkpoint on several threads. The four are threads here; on a
// cluster each would be a process.
//
// usage: embed FOLDER; prints a prediction for each line of FOLDER/test.tsv.
#include <cleave/cleave.h>
#include <fmt/core.h>

#include <fstream>
#include <future>
#include <random>
#include <sstream>
#include <vector>

namespace {

namespace data = cleave::data;
namespace fs = std::filesystem;
using std::chrono_literals::operator""ms;

constexpr int kTrainers = 2;
constexpr int kPservers = 2;
constexpr int kServingThreads = 4;

data::Dataset open_logs(const fs::path& folder, const char* name, const cleave::Program& program) {
  std::ostringstream json;
  json << std::ifstream(folder / "schema.json").rdbuf();
  const data::Schema schema = data::Schema::from_json(json.str());
  return {data::files({folder / name}),
          schema,
          data::fit_to(program, schema.inputs()),
          {.batch_size = 128}};
}

void train(const fs::path& folder) {
  const cleave::Program program = cleave::load_program(folder / "model.cleave");
  const cleave::Plan plan =
      cleave::transpile(program, {.trainers = kTrainers, .pservers = kPservers});
  cleave::Cluster cluster{.token = std::to_string(std::random_device()()), .timeout_seconds = 60};

  std::array<std::promise<std::string>, kPservers> addresses;
  std::vector<std::future<void>> roles;
  for (int p = 0; p < kPservers; ++p) {
    const cleave::ServeOptions options{
        .program = plan.pserver_program(p),
        .on_listening = [&told = addresses.at(p)](auto& address) { told.set_value(address); }};
    roles.push_back(std::async(std::launch::async, cleave::serve, options, cluster));
    std::future<std::string> address = addresses.at(p).get_future();
    while (address.wait_for(10ms) != std::future_status::ready) {
      if (roles.back().wait_for(0ms) == std::future_status::ready) roles.back().get();  // it failed
    }
    cluster.pservers.push_back(address.get());
  }
  cluster.trainers = kTrainers;

  for (cluster.rank = 0; cluster.rank < kTrainers; ++cluster.rank) {
    roles.push_back(std::async(std::launch::async, [&, cluster] {
      cleave::Trainer trainer(plan, {}, std::make_shared<cleave::Job>(cluster));
      data::Dataset logs = open_logs(folder, "train.tsv", program);
      trainer.train(logs);
      trainer.save(folder / "checkpoint");
    }));
  }
  for (std::future<void>& role : roles) role.get();
}

void serve_predictions(const fs::path& folder) {
  const cleave::Predictor predictor(folder / "checkpoint", {"prediction"});
  data::Dataset logs = open_logs(folder, "test.tsv", predictor.program());
  std::vector<cleave::Feed> requests;
  for (logs.start({}); std::optional<cleave::Feed> feed = logs.next();) requests.push_back(*feed);

  std::vector<cleave::Feed> replies(requests.size());
  std::array<std::future<void>, kServingThreads> threads;
  for (size_t first = 0; first < kServingThreads; ++first) {
    threads.at(first) = std::async(std::launch::async, [&, first] {
      for (size_t i = first; i < requests.size(); i += kServingThreads) {
        replies[i] = predictor.predict(requests[i]);
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
  for (const cleave::Feed& reply : replies) {
    for (const float click : reply.at("prediction").data.read<float>()) fmt::print("{}\n", click);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) cleave::fail("usage: embed FOLDER");
  train(argv[1]);
  serve_predictions(argv[1]);
  return 0;
} catch (const cleave::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
