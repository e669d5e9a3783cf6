// Compares the three ways to a reshard's cost with an exhaustive search.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/placement/text.h"
#include "core/reshard/reshard.h"
#include "core/reshard/reshard_table.h"
#include "core/reshard/search.h"
#include "gtest/gtest.h"
#include "tests/core/reshard/exhaustive_reshard.h"

namespace shardplan {
namespace {

constexpr size_t kAll = 1'000'000;
constexpr double kRounding = 1e-12;
constexpr ReduceSet kSum = {Reduce::kSum};

// Links on which latency, bandwidth or a mix decides, for tensors of some
// hundred bytes.
std::vector<ClusterSpec> Clusters(int mesh_rank, std::mt19937& random) {
  std::vector<ClusterSpec> specs(4);
  const double bandwidths[] = {1, 1, 3, 20}, latencies[] = {0, 2, 30, 500};
  for (int mesh_dim = 0; mesh_dim < mesh_rank; ++mesh_dim) {
    specs[1].links.push_back({.bytes_per_second = 7});
    specs[2].links.push_back({1.0 + 9 * mesh_dim * mesh_dim, 1.5});
    specs[3].links.push_back(
        {bandwidths[random() % 4], latencies[random() % 4]});
  }
  // The same on devices, where a wider group can be the quicker one.
  const double rates[] = {1e5, 3e6, 1e8};
  for (const char* device : {"mi300x", "h100"}) {
    specs.push_back({.hardware = Hardware{
                         .device = device,
                         .devices_per_node = 2 + random() % 7,
                         .node_bytes_per_second = 9 * rates[random() % 3],
                         .network_bytes_per_second = rates[random() % 3]}});
  }
  return specs;
}

// Up to `most` distinct indices below `count`.
std::vector<size_t> Sample(size_t count, size_t most, std::mt19937& random) {
  std::vector<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (most >= count) return indices;
  std::shuffle(indices.begin(), indices.end(), random);
  indices.resize(most);
  return indices;
}

// What is wrong with `reshard`, or nothing.
std::string Fault(const ExhaustiveReshard& rules, const DistAttr& source,
                  const DistAttr& target, const Reshard& reshard,
                  ExhaustiveReshard::Length best, int spare_steps) {
  const DistAttr* at = &source;
  Cost total;
  for (const ReshardStep& step : reshard.steps) {
    const auto& valid = rules.placements();
    if (std::find(valid.begin(), valid.end(), step.result) == valid.end()) {
      return "an invalid placement on the way";
    }
    if (rules.Step(*at, step.result) != step) {
      return absl::StrCat("a wrong ", StepKindName(step.kind));
    }
    total += step.cost;
    at = &step.result;
  }
  if (*at != target) return "it ends elsewhere";
  if (total != reshard.cost) return "its cost is not its steps'";
  if (std::abs(total.seconds() - best.seconds) > kRounding * best.seconds ||
      std::ssize(reshard.steps) > best.steps + spare_steps) {
    return absl::StrCat(total.seconds(), " s in ", reshard.steps.size(),
                        " steps, not ", best.seconds, " s in ", best.steps);
  }
  return "";
}

void ExpectShortestOn(const ProcessMesh& mesh, const Cluster& cluster,
                      const Shape& shape, DType dtype, ReduceSet kinds,
                      size_t sample, std::mt19937& random) {
  const ExhaustiveReshard rules(mesh, cluster, shape, dtype, kinds);
  const std::vector<DistAttr>& all = rules.placements();
  const std::vector<size_t> from = Sample(all.size(), sample, random);
  const std::vector<size_t> to = Sample(all.size(), sample, random);
  std::vector<DistAttr> sources, targets;
  PathEnds ends;
  for (const size_t i : from) sources.push_back(all[i]);
  for (const size_t i : to) ends.AddTarget(targets.emplace_back(all[i]));
  const ReshardTable table =
      ReshardTable::Create(mesh, cluster, shape, dtype, sources, targets)
          .value();

  // On larger meshes, mesh dims of size 1 may take free steps of their own.
  int spare_steps = 0;
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    if (mesh.size(mesh_dim) == 1 &&
        mesh.rank() > StepGraph::kMaxRankWithUnitDims)
      spare_steps = 2;
  }
  const Stop never;
  const PlacementText text;
  for (size_t s = 0; s < sources.size(); ++s) {
    const TensorSpec tensor = {shape, sources[s], dtype};
    const auto lengths = rules.From(from[s]);
    WorkMeter meter("mesh", kMaxStrategyWork, never);
    ReshardSearch shared(mesh, cluster, tensor, ends, meter);
    for (size_t t = 0; t < targets.size(); ++t) {
      const ExhaustiveReshard::Length best = lengths[to[t]];
      const auto pair = [&] {
        return text.Format(sources[s]) + " to " + text.Format(targets[t]);
      };
      ASSERT_NEAR(table.seconds(s, t), best.seconds, kRounding * best.seconds)
          << pair();
      ASSERT_LE(shared.LeastSeconds(targets[t]), best.seconds * (1 + kRounding))
          << pair();
      const Reshard alone =
          PlanReshard(mesh, cluster, tensor, targets[t]).value();
      ASSERT_EQ(Fault(rules, sources[s], targets[t], alone, best, spare_steps),
                "")
          << pair();
      const Reshard among_many =
          shared.To(targets[t], best.seconds).value().value();
      ASSERT_EQ(
          Fault(rules, sources[s], targets[t], among_many, best, spare_steps),
          "")
          << pair();
    }
  }
}

// Checks `sample` sources against as many targets, on each kind of cluster.
void ExpectShortest(const Shape& mesh_shape, const Shape& shape,
                    ReduceSet kinds, size_t sample = kAll) {
  const ProcessMesh mesh = ProcessMesh::Create(mesh_shape).value();
  const DType dtype =
      kinds.contains(Reduce::kAny) ? DType::kBool : DType::kFloat32;
  std::mt19937 random(ElementCount(shape) + mesh.process_count());
  int index = 0;
  for (const ClusterSpec& spec : Clusters(mesh.rank(), random)) {
    SCOPED_TRACE(absl::StrCat("mesh ", FormatSizes(mesh_shape), ", shape ",
                              FormatSizes(shape), ", cluster ", index++));
    ExpectShortestOn(mesh, Cluster::Create(mesh, spec).value(), shape, dtype,
                     kinds, sample, random);
  }
}

TEST(ShortestPathTest, AllPairsWithEveryKindOfPartial) {
  const ReduceSet of_bools = kEveryKind - ReduceSet{Reduce::kAvg};
  const ReduceSet of_floats =
      kEveryKind - ReduceSet{Reduce::kAny, Reduce::kAll};
  for (const ReduceSet kinds : {of_floats, of_bools}) {
    ExpectShortest({4}, {8, 5}, kinds);
    ExpectShortest({2, 2}, {8, 4}, kinds);
    ExpectShortest({2, 3}, {7, 5}, kinds);
  }
}

TEST(ShortestPathTest, AllPairsOnTwoMeshDims) {
  ExpectShortest({2, 4}, {8, 16, 8}, kSum);
  ExpectShortest({2, 4}, {10, 3, 1}, kSum);
  ExpectShortest({3, 3}, {7, 7, 7, 9}, kSum);
  ExpectShortest({4, 2}, {15}, kLinearKinds);
}

TEST(ShortestPathTest, ScalarsAndEmptyTensors) {
  ExpectShortest({2, 3, 2}, {}, {Reduce::kSum, Reduce::kAvg, Reduce::kMax});
  ExpectShortest({2, 3}, {0, 5}, kSum);
  ExpectShortest({2, 2, 4}, {0}, kSum);
}

TEST(ShortestPathTest, MeshDimsOfSizeOne) {
  ExpectShortest({1}, {4, 3}, {Reduce::kSum, Reduce::kMax});
  ExpectShortest({1, 1}, {4, 3}, {Reduce::kSum, Reduce::kMax});
  ExpectShortest({1, 4}, {8, 5}, {Reduce::kSum, Reduce::kMax});
  ExpectShortest({2, 1, 2}, {8, 5}, kSum, 30);
  ExpectShortest({1, 3, 1}, {6, 5}, kSum, 30);
  ExpectShortest({2, 1, 4, 1}, {8, 5}, kSum, 15);
}

TEST(ShortestPathTest, SampleOnThreeMeshDims) {
  ExpectShortest({2, 4, 8}, {64, 64, 128}, kSum, 25);
  ExpectShortest({2, 2, 4}, {10, 7}, {Reduce::kSum, Reduce::kAvg, Reduce::kMax},
                 25);
  ExpectShortest({2, 3, 6}, {11, 36}, kSum, 25);
  ExpectShortest({2, 2, 2}, {8, 8, 16, 8}, kSum, 15);
}

// Too large for the exhaustive search. But a table uses no bound and skips no
// PERMUTE, so it shows whether PlanReshard's doing so loses anything.
TEST(ShortestPathTest, AgreesWithTheTableOnFiveMeshDims) {
  constexpr int kTrials = 10;
  constexpr size_t kEnds = 4;
  std::mt19937 random(5);
  const auto draw = [&random](int most) {
    return static_cast<int64_t>(1 + random() % most);
  };
  for (int trial = 0; trial < kTrials; ++trial) {
    const ProcessMesh mesh =
        ProcessMesh::Create({2, 2, 1 + draw(3), 2, 2 * draw(2)}).value();
    const Cluster cluster =
        Cluster::Create(mesh, Clusters(5, random)[trial < 6 ? 3 : 5]).value();
    const Shape shape = {trial % 2 == 0 ? 192 : draw(40), 4 * draw(12)};
    const std::vector<DistAttr> all = AllPlacements(mesh, 2, kSum);
    std::vector<DistAttr> ends;
    for (const size_t i : Sample(all.size(), kEnds, random))
      ends.push_back(all[i]);
    const ReshardTable table =
        ReshardTable::Create(mesh, cluster, shape, DType::kFloat32, ends, ends)
            .value();
    for (size_t s = 0; s < kEnds; ++s) {
      for (size_t t = 0; t < kEnds; ++t) {
        const Reshard reshard =
            PlanReshard(mesh, cluster, {shape, ends[s]}, ends[t]).value();
        EXPECT_NEAR(reshard.cost.seconds(), table.seconds(s, t),
                    kRounding * table.seconds(s, t))
            << "trial " << trial << ", from " << s << " to " << t;
      }
    }
  }
}

// A bound that overshoots anywhere could hide a shortest path.
TEST(ShortestPathTest, SharpenedBoundIsCloseButNeverAbove) {
  const struct {
    Shape mesh, shape;
    ReduceSet kinds;
  } kCases[] = {
      {{2, 2, 2, 2}, {16, 32}, kSum},
      {{2, 4, 2, 3}, {7, 10, 1}, kSum},
      {{2, 3, 6, 2}, {35}, {Reduce::kSum, Reduce::kAvg, Reduce::kMax}},
      {{2, 2, 4, 2}, {0, 5}, kSum},
      {{2, 2, 4, 2, 2}, {64, 9}, kSum},
  };
  std::mt19937 random(7);
  const Stop never;
  double shares = 0, pairs = 0;  // Each bound as a share of the true seconds.
  for (const auto& c : kCases) {
    const ProcessMesh mesh = ProcessMesh::Create(c.mesh).value();
    const std::vector<DistAttr> all =
        AllPlacements(mesh, c.shape.size(), c.kinds);
    for (const ClusterSpec& spec : Clusters(mesh.rank(), random)) {
      const Cluster cluster = Cluster::Create(mesh, spec).value();
      std::vector<DistAttr> targets;
      for (const size_t i : Sample(all.size(), 8, random)) {
        targets.push_back(all[i]);
      }
      const ReshardTable table =
          ReshardTable::Create(mesh, cluster, c.shape, DType::kFloat32, all,
                               targets)
              .value();
      const StepGraph graph(mesh, cluster, c.shape, DType::kFloat32, {});
      for (size_t t = 0; t < targets.size(); ++t) {
        WorkMeter meter("mesh", kMaxReshardWork, never);
        DistanceBound bound(graph, graph.Pack(targets[t]));
        bound.Sharpen(meter);
        for (size_t s = 0; s < all.size(); ++s) {
          const double least = bound.From(graph.Pack(all[s])).seconds;
          ASSERT_LE(least, table.seconds(s, t) * (1 + kRounding))
              << PlacementText().Format(all[s]) << " to "
              << PlacementText().Format(targets[t]) << " on "
              << FormatSizes(c.mesh);
          if (table.seconds(s, t) == 0) continue;
          shares += least / table.seconds(s, t);
          pairs += 1;
        }
      }
    }
  }
  EXPECT_GT(shares, 0.75 * pairs);
}

TEST(ShortestPathTest, SampleOnFourMeshDims) {
  ExpectShortest({2, 2, 2, 4}, {32, 13}, kSum, 12);
  ExpectShortest({2, 3, 2, 3}, {35}, kLinearKinds, 12);
}

}  // namespace
}  // namespace shardplan
