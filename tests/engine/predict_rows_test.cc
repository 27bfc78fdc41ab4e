#include <gmock/gmock.h>

#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/data/dataset.h"
#include "engine/predictor.h"
#include "engine/trainer.h"
#include "framework/base/file.h"

namespace cleave {
namespace {

TEST(PredictRows, GivesWhatADatasetOfTheSameCellsGives) {
  const data::Sources sources{data::text_source(
      "rows.csv", "click,user,item,price\n1,7,a,0.1\n0,7,b,\n1,8,a,30\n0,7,b,2.5\n")};
  const data::Schema schema = data::infer_schema(
      sources, {.label = "click", .categorical = {"user", "item"}, .numeric = {"price"}});
  Builder builder({.seed = 1});
  const Variable rows = nn::lookup(builder.table("emb", 4, {.init = init::normal()}),
                                   builder.input("ids", {kBatch, 2}, DType::kInt64));
  const Variable all = nn::concat({nn::flatten(rows), builder.input("dense", {kBatch, 1})}, 1);
  optim::sgd(0.1).minimize(nn::mean(nn::linear(all, 1, {.name = "out"})));
  const Feed batch = *data::Dataset(sources, schema, schema.inputs(false), {}).next();
  const auto folder = std::filesystem::temp_directory_path() / ("cleave-" + unique_suffix());
  Trainer trainer(builder.program());
  trainer.step(batch);
  trainer.save(folder);
  const Predictor predictor(folder, {"out"}, 1, {}, schema);
  std::filesystem::remove_all(folder);

  const Feed scores = predictor.predict_rows({{{"item", "a"}, {"price", 0.1F}},
                                              {{"item", "b"}},
                                              {{"item", "a"}, {"price", 30}, {"user", "8"}},
                                              {{"price", 2.5}, {"item", std::string_view("b")}}},
                                             {{"user", 7}});

  const Feed expected = predictor.predict(batch);
  EXPECT_THAT(scores.at("out").data.read<float>(),
              testing::ElementsAreArray(expected.at("out").data.read<float>()));
  const auto with_a_word = [&] { std::ignore = predictor.predict_rows({{}, {{"price", "x"}}}); };
  EXPECT_THAT(with_a_word,
              testing::ThrowsMessage<Error>(testing::HasSubstr("row 2, column price")));
}

}  // namespace
}  // namespace cleave
