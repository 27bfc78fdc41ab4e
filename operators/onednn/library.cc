// libcleave_onednn.so: products of bfloat16, with AMX or AVX-512 BF16.

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>

#include "operators/math/gemm_bfloat16.h"
#include "operators/onednn/openmp.h"

namespace cleave::math {
namespace {

using dnnl::memory;

const dnnl::engine& engine() {
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

memory memory_for(const Halves& halves) {
  const auto order = halves.is_transposed ? memory::format_tag::ba : memory::format_tag::ab;
  return {{{halves.rows, halves.columns}, memory::data_type::bf16, order}, engine(), nullptr};
}

// For one thread and one shape.
class Product {
 public:
  Product(const Halves& a, const Halves& b, const Result& out)
      : a_(memory_for(a)),
        b_(memory_for(b)),
        out_({{a.rows, b.columns}, memory::data_type::f32, memory::dims{out.row_step, 1}}, engine(),
             nullptr) {
    dnnl::post_ops after;
    if (out.adds) after.append_sum();
    dnnl::primitive_attr attr;
    attr.set_post_ops(after);
#if DNNL_VERSION_MAJOR >= 3
    matmul_ = dnnl::matmul({engine(), a_.get_desc(), b_.get_desc(), out_.get_desc(), attr});
#else
    matmul_ = dnnl::matmul({{a_.get_desc(), b_.get_desc(), out_.get_desc()}, attr, engine()});
#endif
  }

  void run(const Halves& a, const Halves& b, const Result& out) const {
    a_.set_data_handle(const_cast<uint16_t*>(a.data));
    b_.set_data_handle(const_cast<uint16_t*>(b.data));
    out_.set_data_handle(out.data);
    matmul_.execute(stream_, {{DNNL_ARG_SRC, a_}, {DNNL_ARG_WEIGHTS, b_}, {DNNL_ARG_DST, out_}});
  }

 private:
  memory a_;
  memory b_;
  memory out_;
  dnnl::stream stream_{engine()};
  dnnl::matmul matmul_;
};

bool cpu_multiplies_bfloat16() {
  const auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

const char* multiply_halves(const Halves& a, const Halves& b, const Result& out) {
  thread_local std::map<std::array<int64_t, 7>, Product> products;
  thread_local std::string error;
  // Cleave's own threads share the work. The setting is this thread's, which PyTorch may use too.
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  error.clear();
  try {
    const std::array<int64_t, 7> shape{a.rows,
                                       a.columns,
                                       b.columns,
                                       out.row_step,
                                       a.is_transposed ? 1 : 0,
                                       b.is_transposed ? 1 : 0,
                                       out.adds ? 1 : 0};
    products.try_emplace(shape, a, b, out).first->second.run(a, b, out);
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  omp_set_num_threads(threads);
  return error.empty() ? nullptr : error.c_str();
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const OneDnnLibrary cleave_onednn{cpu_multiplies_bfloat16,
                                                                            multiply_halves};

}  // namespace cleave::math
