#include "operators/cuda/queue.h"

#include <cstring>
#include <limits>
#include <mutex>

namespace cleave::cuda {
namespace {

// For work on the stream of kernels, which runs after whatever used the memory before.
constexpr int64_t kAnyTime = std::numeric_limits<int64_t>::max();

size_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype()); }

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

}  // namespace

class Queue::Block final : public DeferredBytes {
 public:
  Block(std::shared_ptr<Queue> queue, size_t bytes, int64_t idle_after)
      : queue_(std::move(queue)), bytes_(bytes), memory_(queue_->memory_.take(bytes, idle_after)) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() override {
    forget_host_copy();
    queue_->memory_.give_back(memory_, queue_->next_wait());
  }

  [[nodiscard]] Queue& queue() const { return *queue_; }
  [[nodiscard]] std::byte* address(const Tensor& view) const {
    return memory_.data + view.offset_bytes();
  }
  [[nodiscard]] bool has_host_copy() {
    const std::scoped_lock lock(mutex_);
    return source.defined() || downloaded_after_ <= queue_->waits_done_;
  }

  // Returns the wait after which the host has its copy.
  int64_t start_download() {
    const std::scoped_lock lock(mutex_);
    if (source.defined()) return 0;
    if (downloaded_after_ == kAnyTime) {
      const OnGpu on(queue_->gpu_);
      if (download_.data == nullptr) download_ = queue_->pinned_.take(bytes_, queue_->waits_done_);
      queue_->copy(download_.data, memory_.data, bytes_);
      downloaded_after_ = queue_->next_wait();
    }
    return downloaded_after_;
  }

  const std::byte* host_copy() override {
    if (start_download() > queue_->waits_done_) queue_->wait();
    return source.defined() ? source.bytes().data() : download_.data;
  }

  // Needs the only reference.
  void forget_host_copy() {
    queue_->pinned_.give_back(std::exchange(download_, {}), queue_->next_wait());
    downloaded_after_ = kAnyTime;
    source = {};
  }

  Tensor source;  // on the host, if this was uploaded
  std::optional<int64_t> positions_within;

 private:
  std::shared_ptr<Queue> queue_;
  size_t bytes_;
  MemoryPool::Piece memory_;
  std::mutex mutex_;
  MemoryPool::Piece download_;
  int64_t downloaded_after_ = kAnyTime;
};

Queue::Queue(int gpu) : gpu_(gpu) {
  const OnGpu on(gpu);
  kernels_.reset(make_stream());
  uploads_.reset(make_stream());
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  uploaded_.reset(event);
  static std::once_flag started;
  std::call_once(started, end_releases_at_exit);
}

Queue::Block* Queue::block_of(const Tensor& tensor) {
  return dynamic_cast<Block*>(tensor.buffer().deferred());
}

Tensor Queue::make(DType dtype, const Shape& shape) {
  const size_t bytes = shape.elements() * size_of(dtype);
  if (bytes == 0) return {dtype, shape};
  return {dtype, shape, Buffer(std::make_shared<Block>(shared_from_this(), bytes, kAnyTime))};
}

void Queue::copy(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
}

void Queue::write(void* address, const Tensor& tensor) {
  const size_t bytes = bytes_of(tensor);
  if (bytes == 0) return;
  if (const Block* block = block_of(tensor)) {
    if (&block->queue() != this) block->queue().wait();
    copy(address, block->address(tensor), bytes);
  } else {
    const MemoryPool::Piece staged = stage(tensor);
    const cudaError_t status =
        cudaMemcpyAsync(address, staged.data, bytes, cudaMemcpyDefault, stream());
    pinned_.give_back(staged, next_wait());
    check(status);
  }
  wait();
}

MemoryPool::Piece Queue::stage(const Tensor& tensor) {
  const MemoryPool::Piece staged = pinned_.take(bytes_of(tensor), waits_done_);
  std::memcpy(staged.data, tensor.bytes().data(), bytes_of(tensor));
  return staged;
}

Tensor Queue::upload(const Tensor& tensor) {
  const size_t bytes = bytes_of(tensor);
  auto block = std::make_shared<Block>(shared_from_this(), bytes, waits_done_);
  block->source = tensor;
  Tensor placed(tensor.dtype(), tensor.shape(), Buffer(block));
  const MemoryPool::Piece staged = stage(tensor);
  cudaError_t status = cudaMemcpyAsync(block->address(placed), staged.data, bytes,
                                       cudaMemcpyDefault, uploads_.get());
  if (status == cudaSuccess) status = cudaEventRecord(uploaded_.get(), uploads_.get());
  if (status == cudaSuccess) status = cudaStreamWaitEvent(stream(), uploaded_.get(), 0);
  pinned_.give_back(staged, next_wait());
  check(status);
  return placed;
}

// Another queue knows nothing of this one's order, so both are waited for.
Tensor Queue::duplicate(const Tensor& tensor) {
  const Block& from = *block_of(tensor);
  const bool foreign = &from.queue() != this;
  if (foreign) from.queue().wait();
  Tensor twin = make(tensor.dtype(), tensor.shape());
  copy(block_of(twin)->address(twin), from.address(tensor), bytes_of(tensor));
  if (foreign) wait();
  return twin;
}

std::byte* Queue::place(Tensor& tensor) {
  if (tensor.size() == 0) return nullptr;
  if (const Block* block = block_of(tensor); block == nullptr) {
    tensor = upload(tensor);
  } else if (&block->queue() != this) {
    tensor = duplicate(tensor);
  }
  return block_of(tensor)->address(tensor);
}

std::byte* Queue::own(Tensor& tensor) {
  if (place(tensor) == nullptr) return nullptr;
  if (tensor.buffer().has_other_references()) tensor = duplicate(tensor);
  block_of(tensor)->forget_host_copy();
  return block_of(tensor)->address(tensor);
}

void Queue::start_download(const Tensor& tensor) {
  Block* block = block_of(tensor);
  if (block == nullptr || &block->queue() != this) return;
  downloads_done_after_ = std::max(downloads_done_after_, block->start_download());
}

void Queue::finish_downloads() {
  if (downloads_done_after_ > waits_done_) wait();
}

// The kernels' stream has waited for each upload.
void Queue::wait() {
  const int64_t number = ++waits_begun_;
  check(cudaStreamSynchronize(stream()));
  int64_t done = waits_done_;
  while (done < number && !waits_done_.compare_exchange_weak(done, number)) {
  }
}

bool Queue::is_on_host(const Tensor& tensor) {
  Block* block = block_of(tensor);
  return block == nullptr || block->has_host_copy();
}

void Queue::note_positions(const Tensor& positions, int64_t rows) {
  if (Block* block = block_of(positions)) block->positions_within = rows;
}

bool Queue::are_positions_within(const Tensor& positions, int64_t rows) {
  const Block* block = block_of(positions);
  return block != nullptr && block->positions_within && *block->positions_within <= rows;
}

}  // namespace cleave::cuda
