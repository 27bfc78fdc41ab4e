// A hand-fused training loop with no IR, executor or coordination: the speed that a framework can
// approach. Each of two threads does the arithmetic and memory traffic of training its own copy, on
// random labels. Over gRPC, each step also echoes its real byte count on a loopback stream.
//
// usage: floor IDS_FILE WARM_STEPS alone|grpc WIDTH...; prints samples per second.

#include <dnnl.h>
#include <grpcpp/grpcpp.h>
#include <malloc.h>

#include <barrier>
#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <span>
#include <thread>

#include "floor.grpc.pb.h"

namespace {

using floor_echo::Blob;
using Floats = std::vector<float>;

constexpr int kBatch = 1024;
constexpr int kSlots = 26;
constexpr int kDim = 16;
constexpr int kIds = kBatch * kSlots;
constexpr int kThreads = 2;
constexpr int kAhead = 16;  // of a prefetch
constexpr size_t kMostRows = size_t{1} << 21;

// Numbers ids in order of arrival, by open addressing.
class Index {
 public:
  explicit Index(int bits) : shift_(64 - bits), slots_(size_t{1} << bits) {}

  uint32_t size() const { return size_; }
  void clear() {
    std::fill(slots_.begin(), slots_.end(), Slot{});
    size_ = 0;
  }
  void prefetch(uint64_t id) const { __builtin_prefetch(&slots_[home(id)]); }
  uint32_t find(uint64_t id) {
    for (size_t i = home(id);; i = (i + 1) & (slots_.size() - 1)) {
      if (slots_[i].id == id) return slots_[i].number;
      if (slots_[i].id == kEmpty) return (slots_[i] = {id, size_++}).number;
    }
  }

 private:
  static constexpr uint64_t kEmpty = ~uint64_t{0};
  struct Slot {
    uint64_t id = kEmpty;
    uint32_t number = 0;
  };
  size_t home(uint64_t id) const { return id * 0x9E3779B97F4A7C15 >> shift_; }

  int shift_;
  uint32_t size_ = 0;
  std::vector<Slot> slots_;
};

void adagrad(float* __restrict weight, float* __restrict sum, const float* __restrict grad, int n) {
  for (int i = 0; i < n; ++i) {
    sum[i] += grad[i] * grad[i];
    weight[i] -= 0.01F * grad[i] / (std::sqrt(sum[i]) + 1e-10F);
  }
}

class Model {
 public:
  explicit Model(const std::vector<int>& widths) : widths_(widths) {
    for (const int width : widths) values_.emplace_back(kBatch * width, 0.1F);
    value_grads_ = values_;
    for (size_t layer = 0; layer + 1 < widths.size(); ++layer) {
      weights_.emplace_back(widths[layer] * widths[layer + 1], 0.1F);
      dense_bytes_ += weights_.back().size() * sizeof(float);
    }
    sums_ = weight_grads_ = weights_;
    std::normal_distribution<float> normal(0, 0.05F);
    for (Floats& weight : weights_) std::ranges::generate(weight, [&] { return normal(random_); });
  }

  // Returns the bytes that a parameter server would move each way.
  size_t read_rows(const uint64_t* ids) {
    distinct_.clear();
    for (int i = 0; i < kIds; ++i) {
      where_[i] = distinct_.find(ids[i]);
      keys_[where_[i]] = ids[i];
    }
    const int count = distinct_.size();
    for (int i = 0; i < count; ++i) {
      table_.prefetch(keys_[i + kAhead]);
      handles_[i] = table_.find(keys_[i]);
    }
    if (table_.size() > kMostRows) throw std::length_error("too many steps for the floor's table");
    for (int i = 0; i < count; ++i) {
      __builtin_prefetch(row(i + kAhead));
      std::memcpy(&rows_[i * kDim], row(i), sizeof(float) * kDim);
    }
    return count * (sizeof(float) * kDim + sizeof(uint64_t) / 2) + dense_bytes_;
  }

  void train() {
    forward();
    backward();
    update_rows();
  }

 private:
  float* row(int i) { return &store_[size_t{handles_[i]} * 2 * kDim]; }
  int input_offset(int i) const { return i / kSlots * widths_[0] + i % kSlots * kDim; }

  void forward() {
    for (int i = 0; i < kIds; ++i) {
      std::memcpy(&values_[0][input_offset(i)], &rows_[where_[i] * kDim], sizeof(float) * kDim);
    }
    for (size_t layer = 0; layer < weights_.size(); ++layer) {
      const int k = widths_[layer];
      const int m = widths_[layer + 1];
      Floats& out = values_[layer + 1];
      dnnl_sgemm('N', 'N', kBatch, m, k, 1, values_[layer].data(), k, weights_[layer].data(), m, 0,
                 out.data(), m);
      if (m == 1) break;
      for (float& value : out) value = std::max(value, 0.0F);
    }
  }

  void backward() {
    for (int i = 0; i < kBatch; ++i) {
      const float label = random_() % 4 == 0 ? 1 : 0;
      value_grads_.back()[i] = (1 / (1 + std::exp(-values_.back()[i])) - label) / kBatch;
    }
    for (size_t layer = weights_.size(); layer-- > 0;) {
      const int k = widths_[layer];
      const int m = widths_[layer + 1];
      float* grad = value_grads_[layer + 1].data();
      const float* out = values_[layer + 1].data();
      for (int i = 0; m > 1 && i < kBatch * m; ++i) grad[i] *= out[i] > 0;
      dnnl_sgemm('T', 'N', k, m, kBatch, 1, values_[layer].data(), k, grad, m, 0,
                 weight_grads_[layer].data(), m);
      dnnl_sgemm('N', 'T', kBatch, k, m, 1, grad, m, weights_[layer].data(), m, 0,
                 value_grads_[layer].data(), k);
      adagrad(weights_[layer].data(), sums_[layer].data(), weight_grads_[layer].data(), k * m);
    }
  }

  void update_rows() {
    const int count = distinct_.size();
    std::fill_n(row_grads_.begin(), count * kDim, 0.0F);
    for (int i = 0; i < kIds; ++i) {
      float* __restrict sum = &row_grads_[where_[i] * kDim];
      const float* __restrict grad = &value_grads_[0][input_offset(i)];
      for (int d = 0; d < kDim; ++d) sum[d] += grad[d];
    }
    for (int i = 0; i < count; ++i) {
      __builtin_prefetch(row(i + kAhead));
      __builtin_prefetch(row(i + kAhead) + kDim);
      adagrad(row(i), row(i) + kDim, &row_grads_[i * kDim], kDim);
    }
  }

  std::vector<int> widths_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::vector<Floats> weights_, sums_, weight_grads_, values_, value_grads_;
  size_t dense_bytes_ = 0;
  Index table_{22};
  Index distinct_{16};
  Floats store_ = Floats(kMostRows * 2 * kDim, 0.01F);  // each row beside its Adagrad sum
  Floats rows_ = Floats(size_t{kIds} * kDim);
  Floats row_grads_ = rows_;
  std::vector<uint32_t> where_ = std::vector<uint32_t>(kIds);
  std::vector<uint32_t> handles_ = std::vector<uint32_t>(kIds + kAhead);
  std::vector<uint64_t> keys_ = std::vector<uint64_t>(kIds + kAhead);
};

struct EchoService : floor_echo::Echo::Service {
  grpc::Status Step(grpc::ServerContext*, grpc::ServerReaderWriter<Blob, Blob>* stream) override {
    for (Blob blob; stream->Read(&blob);) stream->Write(blob);
    return grpc::Status::OK;
  }
};

std::shared_ptr<grpc::Channel> connect(int port) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel("127.0.0.1:" + std::to_string(port),
                                   grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 6) {
    std::cerr << "usage: floor IDS_FILE WARM_STEPS alone|grpc WIDTH...\n";
    return 2;
  }
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  std::vector<uint64_t> ids(std::filesystem::file_size(argv[1]) / sizeof(uint64_t));
  std::ifstream(argv[1], std::ios::binary)
      .read(reinterpret_cast<char*>(ids.data()), std::span(ids).size_bytes());
  const size_t steps = ids.size() / kIds;
  const size_t warm_steps = std::stoul(argv[2]);
  const bool echo = std::string_view(argv[3]) == "grpc";
  std::vector<int> widths;
  for (const char* width : std::span(argv + 4, argv + argc)) widths.push_back(std::stoi(width));

  int port = 0;
  EchoService service;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .BuildAndStart();
  std::vector<std::chrono::steady_clock::time_point> marks;
  std::barrier mark(kThreads,
                    [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  const auto train = [&] {
    const auto stub = floor_echo::Echo::NewStub(connect(port));
    grpc::ClientContext context;
    const auto stream = stub->Step(&context);
    Blob blob;
    Model model(widths);
    for (size_t step = 0; step < steps; ++step) {
      if (step == warm_steps) mark.arrive_and_wait();
      const size_t bytes = model.read_rows(&ids[step * kIds]);
      if (echo) {
        blob.mutable_data()->resize(bytes);
        if (!stream->Write(blob) || !stream->Read(&blob)) throw std::runtime_error("no echo");
      }
      model.train();
    }
    mark.arrive_and_wait();
    stream->WritesDone();
    stream->Finish();
  };
  {
    const std::jthread other(train);
    train();
  }
  const std::chrono::duration<double> seconds = marks.at(1) - marks.at(0);
  std::cout << kThreads * (steps - warm_steps) * kBatch / seconds.count() << '\n';
}
