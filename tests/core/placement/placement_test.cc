#include <vector>

#include "core/placement/shards.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardplan {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;

// The offset and size of each process's rows.
std::vector<std::pair<int64_t, int64_t>> Rows(
    int64_t rows, ShapeView mesh_shape, std::initializer_list<int> mesh_dims) {
  const ProcessMesh mesh = ProcessMesh::Create(mesh_shape).value();
  TensorSpec tensor = {.shape = {rows}, .dist_attr = {.cuts = {Cuts()}}};
  for (const int dim : mesh_dims) tensor.dist_attr.cuts[0].push_back(dim);
  std::vector<std::pair<int64_t, int64_t>> result;
  for (int64_t position = 0; position < mesh.process_count(); ++position) {
    const ShardBox box = LocateShard(mesh, tensor, position);
    result.emplace_back(box.offset[0], box.shape[0]);
  }
  return result;
}

TEST(ShardsTest, TrailingShardsAreShort) {
  EXPECT_THAT(Rows(10, {4}, {0}),
              ElementsAre(Pair(0, 3), Pair(3, 3), Pair(6, 3), Pair(9, 1)));
}

TEST(ShardsTest, CutsNestInTheirOrder) {
  EXPECT_THAT(Rows(10, {2, 2}, {0, 1}),
              ElementsAre(Pair(0, 3), Pair(3, 2), Pair(5, 3), Pair(8, 2)));
  EXPECT_THAT(Rows(10, {2, 2}, {1, 0}),
              ElementsAre(Pair(0, 3), Pair(5, 3), Pair(3, 2), Pair(8, 2)));
}

TEST(ShardsTest, AnEmptyShardLiesAtTheEndOfItsPiece) {
  EXPECT_THAT(Rows(2, {2, 2}, {0, 1}),
              ElementsAre(Pair(0, 1), Pair(1, 0), Pair(1, 1), Pair(2, 0)));
}

TEST(ShardsTest, FindsProcessesAndTheirGroups) {
  const int64_t ids[] = {50, 40, 30, 20, 10, 0};
  const ProcessMesh mesh = ProcessMesh::Create({2, 3}, ids).value();
  const std::vector<int64_t> positions = FindPositions(mesh, {0, 40}).value();
  EXPECT_THAT(positions, ElementsAre(5, 1));
  EXPECT_THAT(FindGroups(mesh, 0, positions), ElementsAre(1, 2));
  EXPECT_THAT(FindGroups(mesh, 1, positions), ElementsAre(0, 3));
  EXPECT_THAT(FindPositions(mesh, {0, 1}).status().ToString(),
              HasSubstr("process_ids[1]: got 1, but the mesh has no such"));
}

TEST(CutsTest, HoldsEveryMeshDimInOrder) {
  Cuts outer;
  Cuts inner;
  for (const int dim : {11, 0, 5, 1, 2, 3}) outer.push_back(dim);
  for (const int dim : {4, 6, 7, 8, 10, 9}) inner.push_back(dim);
  outer.Append(inner);
  std::vector<int> dims;
  for (const int dim : outer) dims.push_back(dim);
  EXPECT_THAT(dims, ElementsAre(11, 0, 5, 1, 2, 3, 4, 6, 7, 8, 10, 9));
  EXPECT_EQ(outer.size(), kMaxMeshRank.value);
}

TEST(MeshTest, RefusesBadGrids) {
  const struct {
    Shape shape;
    Shape ids;
    const char* want;
  } cases[] = {
      {{}, {}, "shape: got no dims"},
      {{2, 0}, {}, "shape[1]: got 0"},
      {Shape(13, 1), {}, "max_mesh_rank is 12"},
      {{1 << 20, 2}, {}, "max_processes is 1048576"},
      {{kSaturatedSize, kSaturatedSize}, {}, "max_processes"},
      {{2}, {0}, "process_ids: got 1 ids, but the mesh has 2"},
      {{3}, {4, 2, 4}, "process_ids: got 4 twice"},
      {{2}, {0, -1}, "process_ids[1]: got -1"},
  };
  for (const auto& c : cases) {
    EXPECT_THAT(ProcessMesh::Create(c.shape, c.ids).status().ToString(),
                HasSubstr(c.want));
  }
}

TEST(ShapeTest, ZeroAndUnknownSizesHideNoOverflow) {
  constexpr int64_t kLarge = int64_t{1} << 40;
  EXPECT_TRUE(CheckShape({kLarge, 0, kUnknownSize}).ok());
  EXPECT_FALSE(CheckShape({0, kLarge, kLarge}).ok());
  EXPECT_FALSE(CheckShape({kUnknownSize, kLarge, kLarge}).ok());
}

}  // namespace
}  // namespace shardplan
