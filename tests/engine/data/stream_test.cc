#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "engine/data/dataset.h"
#include "framework/base/file.h"

namespace cleave::data {
namespace {

class FollowedFolder : public testing::Test {
 public:
  FollowedFolder() { std::filesystem::create_directory(folder); }
  ~FollowedFolder() override { std::filesystem::remove_all(folder); }

  void append(const std::string& name, const std::string& text) const {
    std::ofstream(folder / name, std::ios::app) << text;
  }

  static std::vector<int64_t> next_ids(Dataset& dataset) {
    std::optional<Feed> feed;
    while (!feed) feed = dataset.next();
    const auto ids = feed->at("ids").data.read<int64_t>();
    return {ids.begin(), ids.end()};
  }

  std::filesystem::path folder = std::filesystem::path(testing::TempDir()) / unique_suffix();
};

TEST_F(FollowedFolder, GoesOnFromTheMarksOfABatch) {
  append("a.csv", "n,click\n1,0\n2,1\n3,0\n");
  const Stream stream({folder});
  const Schema schema = infer_schema(stream.first_events(3), {.ids = {"n"}});
  Dataset dataset(stream, schema, schema.inputs(), {.batch_size = 2});

  EXPECT_THAT(next_ids(dataset), testing::ElementsAre(1, 2));
  const Marks marks = dataset.moved_marks();
  EXPECT_THAT(next_ids(dataset), testing::ElementsAre(3));
  EXPECT_EQ(dataset.origins()(0), (folder / "a.csv").string() + ", line 4");
  EXPECT_FALSE(dataset.next());

  append("a.csv", "4,1\n");
  dataset.start({.marks = marks});
  EXPECT_THAT(next_ids(dataset), testing::ElementsAre(3, 4));
}

}  // namespace
}  // namespace cleave::data
