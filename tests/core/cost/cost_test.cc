// The contract in core/cost/cluster.h, and what presets make of a request.
#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/cost/cluster.h"
#include "core/cost/efficiency.h"
#include "core/cost/kernel_cost.h"
#include "core/cost/nodes.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/inference/priced_call.h"

namespace shardplan {
namespace {

using testing::HasSubstr;

constexpr double kRounding = 1 + 1e-12;
constexpr StepKind kCollectives[] = {StepKind::kAllReduce, StepKind::kAllGather,
                                     StepKind::kReduceScatter,
                                     StepKind::kAllToAll, StepKind::kPermute};

ClusterSpec On(Hardware hardware) { return {.hardware = std::move(hardware)}; }

ProcessMesh MeshOf(const Shape& shape, absl::Span<const int64_t> ids = {}) {
  return ProcessMesh::Create(shape, ids).value();
}

Shape RandomMeshShape(std::mt19937& random) {
  constexpr int64_t kSizes[] = {1, 2, 2, 3, 4, 6, 8};
  Shape shape(1 + random() % 4);
  for (int64_t& size : shape) size = kSizes[random() % std::size(kSizes)];
  return shape;
}

void ExpectContract(const ProcessMesh& mesh, const Cluster& cluster,
                    MeshDimSet mesh_dims, StepKind kind) {
  const ProcessGroup group = cluster.GroupOf(mesh, mesh_dims);
  double before = 0;
  for (int64_t size = 0; size < int64_t{1} << 34; size = 3 * size + 1) {
    const auto bytes = static_cast<double>(size);
    const Cost cost = group.StepCost(kind, bytes);
    ASSERT_GE(cost.seconds(), before);
    before = cost.seconds();
    ASSERT_GE(cost.seconds(),
              cost.bytes_sent / cluster.device()->node_bytes_per_second);
    double slowest_permute = 0;
    for (const int mesh_dim : mesh_dims) {
      if (mesh.size(mesh_dim) == 1) continue;
      const Link& best = cluster.link(mesh_dim);
      ASSERT_GE(cost.seconds() * kRounding,
                best.latency_seconds + cost.bytes_sent / best.bytes_per_second);
      slowest_permute = std::max(
          slowest_permute,
          cluster.GroupOf(mesh, {mesh_dim}).StepCost(kind, bytes).seconds());
    }
    ASSERT_TRUE(kind != StepKind::kPermute ||
                cost.seconds() == slowest_permute);
  }
}

TEST(ContractTest, HoldsForCollectives) {
  std::mt19937 random(1);
  for (const Device& preset : DevicePresets()) {
    for (int trial = 0; trial < 30; ++trial) {
      SCOPED_TRACE(absl::StrCat(preset.name, ", trial ", trial));
      const ProcessMesh mesh = MeshOf(RandomMeshShape(random));
      Hardware hardware = {.device = std::string(preset.name)};
      if (trial % 2 == 0) hardware.devices_per_node = 1 + random() % 16;
      if (trial % 3 == 0) hardware.node_bytes_per_second = 1e9;
      const Cluster cluster = Cluster::Create(mesh, On(hardware)).value();
      for (int bits = 0; bits < 1 << mesh.rank(); ++bits) {
        for (const StepKind kind : kCollectives) {
          ExpectContract(mesh, cluster, MeshDimSet::FromBits(bits), kind);
        }
      }
    }
  }
}

TEST(ContractTest, HoldsForKernels) {
  std::mt19937 random(2);
  const auto draw = [&random] {
    return static_cast<double>(int64_t{1} << random() % 45);
  };
  for (const Device& preset : DevicePresets()) {
    for (const absl::string_view call :
         {"relu 8", "matmul bfloat16:8x8 bfloat16:8x8", "matmul 8x8 8x8",
          "flash_attn 2x6x4x2 2x6x2x2 2x6x2x2"}) {
      SCOPED_TRACE(absl::StrCat(preset.name, ", ", call));
      const PricedCall priced(call, On({.device = std::string(preset.name)}));
      const Signature signature = priced.signature();
      const auto seconds = [&](double flops, double bytes) {
        return KernelSeconds(signature, flops, bytes, priced.pricing.cluster);
      };
      for (int trial = 0; trial < 50; ++trial) {
        const double bytes = draw();
        const double flops =
            signature.arithmetic == Arithmetic::kNone ? 0 : draw();
        const double whole = seconds(flops, bytes);
        EXPECT_GT(whole, flops / preset.flops_per_second);
        EXPECT_GT(whole, bytes / preset.memory_bytes_per_second);
        EXPECT_LE(seconds(flops / 3, bytes), whole);
        EXPECT_LE(seconds(flops, bytes / 3), whole);
        EXPECT_GE(3 * seconds(flops / 3, bytes / 3), whole);
      }
    }
  }
}

// By counting, for the groups along `mesh_dims`.
int64_t FewestInANode(const ProcessMesh& mesh, MeshDimSet mesh_dims,
                      int64_t devices_per_node) {
  std::map<std::pair<int64_t, int64_t>, int64_t> counts;
  for (int64_t position = 0; position < mesh.process_count(); ++position) {
    int64_t first = position;
    for (const int mesh_dim : mesh_dims) {
      first -= mesh.Coordinate(position, mesh_dim) * mesh.Stride(mesh_dim);
    }
    ++counts[{first, mesh.ProcessId(position) / devices_per_node}];
  }
  int64_t fewest = mesh.process_count();
  for (const auto& entry : counts) fewest = std::min(fewest, entry.second);
  return fewest;
}

TEST(NodesTest, AgreesWithCounting) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 600; ++trial) {
    SCOPED_TRACE(trial);
    const Shape shape = RandomMeshShape(random);
    std::vector<int64_t> ids(trial % 3 == 0 ? 0 : ElementCount(shape));
    std::iota(ids.begin(), ids.end(), 4 * (random() % 3));
    if (trial % 3 == 1) std::shuffle(ids.begin(), ids.end(), random);
    const ProcessMesh mesh = MeshOf(shape, ids);
    const auto node = static_cast<int64_t>(1 + random() % 40);
    int64_t product = 1;
    for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
      const int64_t ranks = RanksPerNode(mesh, mesh_dim, node);
      ASSERT_EQ(ranks, FewestInANode(mesh, {mesh_dim}, node));
      product *= ranks;
    }
    ASSERT_LE(product,
              FewestInANode(mesh, MeshDimSet::Below(mesh.rank()), node));
  }
}

// What one of 64 H100s sends in a second of a large collective.
double Rate(const Shape& shape, MeshDimSet mesh_dims, StepKind kind) {
  const ProcessMesh mesh = MeshOf(shape);
  const Cost cost = Cluster::Create(mesh, On({.device = "h100", .devices = 64}))
                        ->GroupOf(mesh, mesh_dims)
                        .StepCost(kind, 1e12);
  return cost.bytes_sent / cost.seconds();
}

TEST(HardwareTest, AGroupDrivesACardForEachRankInANode) {
  constexpr double kCard = 40e9, kNear = 1e8;
  EXPECT_NEAR(Rate({8, 8}, {0}, StepKind::kAllGather), kCard, kNear);
  EXPECT_NEAR(Rate({32, 2}, {0}, StepKind::kAllGather), 4 * kCard, kNear);
  EXPECT_NEAR(Rate({8, 8}, {0, 1}, StepKind::kAllGather), 8 * kCard, kNear);
  // These send each process's own bytes through its own card.
  EXPECT_NEAR(Rate({64}, {0}, StepKind::kPermute), kCard, kNear);
  EXPECT_NEAR(Rate({64}, {0}, StepKind::kAllToAll), kCard * 63 / 56, kNear);
}

TEST(HardwareTest, AStageKeepsItsPlaceInTheNodes) {
  // The pipeline's mesh dim is the inner one, so it fills the nodes.
  const ProcessMesh mesh = MeshOf({4, 8}), stage = MeshOf({4, 1});
  const Cluster cluster = Cluster::Create(mesh, On({.device = "h100"})).value();
  EXPECT_EQ(cluster.GroupOf(stage, {0, 1}).StepCost(StepKind::kAllGather, 1e6),
            cluster.GroupOf(mesh, {0}).StepCost(StepKind::kAllGather, 1e6));
}

TEST(HardwareTest, TheBudgetLeavesAReserve) {
  const auto budget = [](const ClusterSpec& spec) {
    return Cluster::Create(MeshOf({8}), spec)->memory_bytes();
  };
  EXPECT_EQ(budget(On({.device = "h100"})), int64_t{72} << 30);
  EXPECT_EQ(budget(On({.device = "h100", .memory_bytes = 1000})), 900);
  EXPECT_EQ(budget({.memory_bytes = 5, .hardware = Hardware{"h100"}}), 5);
  EXPECT_EQ(budget({}), 0);
}

TEST(HardwareTest, ErrorsNameTheField) {
  const Hardware h100 = {.device = "h100"};
  const struct {
    ClusterSpec spec;
    std::string want;
  } kCases[] = {
      {On({}), "cluster.hardware.device: got '', but the presets are a100-"},
      {{.links = {{}}, .hardware = h100}, "cluster.links: got 1, but cluster."},
      {{.flops_per_second = 1, .hardware = h100}, "cluster.flops_per_second"},
      {{.memory_bytes_per_second = 1, .hardware = h100},
       "cluster.memory_bytes_per_second"},
      {{.memory_bytes = -1, .hardware = h100}, "cluster.memory_bytes: got -1"},
      {On({.device = "h100", .devices = 4}),
       "cluster.hardware.devices: got 4, but the mesh has 8 processes"},
      {On({.device = "h100", .devices = 16}), "hardware.devices: got 16"},
      {On({.device = "h100", .devices = -1}), "hardware.devices: got -1"},
      {On({.device = "h100", .devices_per_node = 0}),
       "hardware.devices_per_node: got 0"},
      {On({.device = "h100", .memory_bytes = 0}),
       "hardware.memory_bytes: got 0"},
      {On({.device = "h100", .flops_per_second = 0}),
       "hardware.flops_per_second: got 0"},
      {On({.device = "h100",
           .network_bytes_per_second =
               std::numeric_limits<double>::quiet_NaN()}),
       "hardware.network_bytes_per_second: got nan"},
  };
  for (const auto& c : kCases) {
    EXPECT_THAT(Cluster::Create(MeshOf({8}), c.spec).status().ToString(),
                HasSubstr(c.want));
  }
  const std::vector<int64_t> ids = {3, 11};
  const auto status = [&ids](int64_t devices) {
    return Cluster::Create(MeshOf({2}, ids), On({"h100", devices})).status();
  };
  EXPECT_EQ(status(16), absl::OkStatus());
  EXPECT_THAT(status(8).ToString(), HasSubstr("has the process id 11"));
}

}  // namespace
}  // namespace shardplan
