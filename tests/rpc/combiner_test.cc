#include "rpc/server/combiner.h"

#include <gmock/gmock.h>

#include <vector>

#include "rpc/wire/lent_bytes.h"

namespace cleave {
namespace {

using testing::Each;
using testing::ElementsAre;

// Three trainers add up one piece. The last has lent its array, whose second half is the piece.
class LentSum : public testing::Test {
 protected:
  void add_up(bool first_is_paced) {
    post(0, Tensor::of<float>({2}, {10, 20}), first_is_paced);
    post(1, Tensor::of<float>({2}, {100, 200}), true);
    post(2, Tensor(DType::kFloat32, {4}, Buffer(loan)).slice_rows(2, 2), true);
    EXPECT_EQ(results.size(), 3);
    EXPECT_THAT(results, Each(ElementsAre(113, 224)));
  }

  void post(int rank, Tensor value, bool paced) {
    Message request;
    request.header.mutable_request()->mutable_combine()->add_pieces()->set_paced(paced);
    request.values.emplace_back(std::move(value));
    combiner.post(rank, std::move(request));
  }

  std::vector<float> array{1, 2, 3, 4};
  std::shared_ptr<LentBytes> loan =
      std::make_shared<LentBytes>(std::as_writable_bytes(std::span(array)), nullptr);
  std::vector<std::vector<float>> results;
  Combiner combiner{3, [this](int /*rank*/, const Message& reply) {
                      const auto sum = reply.values.at(0).data.read<float>();
                      results.emplace_back(sum.begin(), sum.end());
                    }};
};

TEST_F(LentSum, IsMadeInTheArray) {
  add_up(true);
  EXPECT_THAT(array, ElementsAre(1, 2, 113, 224));
}

TEST_F(LentSum, IsMadeElsewhereIfATrainerMayFetchItLate) {
  add_up(false);
  EXPECT_THAT(array, ElementsAre(1, 2, 3, 4));
}

TEST_F(LentSum, IsMadeElsewhereOnceTheArrayIsRecalled) {
  loan->recall();
  add_up(true);
  EXPECT_THAT(array, ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace cleave
