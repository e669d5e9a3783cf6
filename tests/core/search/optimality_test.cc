// Compares the search with trying every plan, on seeded random graphs.
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/search/exhaustive.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;

constexpr double kMostPlans = 300'000;
constexpr double kRounding = 1e-8;

struct Family {
  const char* name;
  Shape mesh;
  bool training;
  int nodes;
  int graphs;
  bool one_hub = false;  // Most nodes read one tensor.
};

// Every tensor is [rows, columns] or its transpose.
class RandomModel {
 public:
  RandomModel(const Family& family, int seed)
      : family_(family), random_(seed) {}

  Model Make() {
    model_.mesh = family_.mesh;
    for (size_t i = 0; i < model_.mesh.size(); ++i) {
      model_.cluster.links.push_back({Rate(), Below(2) * 10 / Rate()});
    }
    // Now and then, kernels cost little beside reshards.
    const double speedup = Below(5) == 0 ? 1e5 : 1;
    model_.cluster.flops_per_second = speedup * Rate();
    model_.cluster.memory_bytes_per_second = speedup * Rate();
    NewInput({4 + Below(3), 3 + Below(6)}, /*parameter=*/true);
    for (int i = 0; i < family_.nodes; ++i) AddNode();
    const std::string last = tensors_.back().name;
    if (family_.training) {
      model_.TrainOn(last).query.training->optimizer_bytes_per_element =
          Below(5);
    } else if (Below(2) == 0) {
      model_.Output(last);
    } else {
      model_.Output(last, Placement());
    }
    if (Below(4) == 0) model_.Output(Any().name, Placement());
    return model_;
  }

 private:
  struct Named {
    std::string name;
    Shape shape;
  };

  int Below(int end) { return static_cast<int>(random_() % end); }
  double Rate() { return 100.0 * (1 << Below(6)); }

  DistAttr Placement() {
    std::vector<std::vector<int>> cuts(2);
    std::vector<int> summed;
    for (int mesh_dim = 0; mesh_dim < std::ssize(model_.mesh); ++mesh_dim) {
      const int role = Below(7);
      if (role < 4) cuts[role % 2].push_back(mesh_dim);
      if (role == 4) summed.push_back(mesh_dim);
    }
    return Placed(cuts, summed);
  }

  std::string NewInput(const Shape& shape, bool parameter) {
    tensors_.push_back({absl::StrCat("t", tensors_.size()), shape});
    model_.Input(tensors_.back().name, shape);
    model_.query.graph.inputs.back().parameter = parameter;
    if (Below(3) == 0) model_.At(Placement());
    return tensors_.back().name;
  }

  Named Any() {
    if (family_.one_hub && Below(4) != 0) return tensors_[0];
    return tensors_[Below(static_cast<int>(tensors_.size()))];
  }

  std::string Shaped(const Shape& shape) {
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (const Named other = Any(); other.shape == shape) return other.name;
    }
    return NewInput(shape, /*parameter=*/Below(2) == 0);
  }

  // In training each node reads the one before, so that the loss needs all.
  void AddNode() {
    const auto [x, shape] =
        family_.training || Below(2) == 0 ? tensors_.back() : Any();
    Shape result = shape;
    std::string call;
    std::vector<Attr> attrs;
    switch (Below(family_.one_hub ? 3 : 9)) {
      case 0:
        call = absl::StrCat("add(", x, ", ", Shaped(shape), ")");
        break;
      case 1:
        call = absl::StrCat("multiply(", x, ", ", Shaped(shape), ")");
        break;
      case 2:
      case 3:
        call = absl::StrCat("matmul(", x, ", ", Shaped(shape), ")");
        attrs = {{"transpose_y", true}};
        result[1] = shape[0];
        break;
      case 4:
      case 5:
        call = absl::StrCat("transpose(", x, ")");
        attrs = {{"perm", IntList{1, 0}}};
        result = {shape[1], shape[0]};
        break;
      case 6:
        call = absl::StrCat("reshape(", x, ")");
        result = {shape[1], shape[0]};
        attrs = {{"shape", result}};
        break;
      case 7:
        call = absl::StrCat(Below(2) == 0 ? "softmax(" : "cumsum(", x, ")");
        attrs = {{"axis", static_cast<double>(Below(2))}};
        break;
      default:
        call = absl::StrCat(Below(2) == 0 ? "tanh(" : "gelu(", x, ")");
    }
    tensors_.push_back({absl::StrCat("t", tensors_.size()), result});
    model_.Node(absl::StrCat(tensors_.back().name, " = ", call), attrs);
    if (Below(family_.one_hub ? 2 : 6) != 0) return;
    const DistAttr pin = Placement();
    const bool open = pin == Placed({{}, {}}) && model_.mesh.size() > 1;
    model_.Pin(tensors_.back().name, pin, open ? MeshDimSet{0} : MeshDimSet());
  }

  const Family& family_;
  std::mt19937 random_;
  Model model_;
  std::vector<Named> tensors_;
};

void ExpectOptimal(Model model, int64_t budget, double seconds) {
  SCOPED_TRACE(absl::StrCat("budget ", budget));
  model.cluster.memory_bytes = budget;
  for (const double gap : {0.0, 0.3}) {
    model.query.relative_gap = gap;
    const absl::StatusOr<Plan> plan = model.Try();
    ASSERT_EQ(plan.status(), absl::OkStatus());
    const double bound = plan->lower_bound_seconds.value();
    EXPECT_LE(bound, seconds * (1 + kRounding));
    EXPECT_GE(plan->cost.seconds(), seconds * (1 - kRounding));
    EXPECT_LE(plan->cost.seconds(), bound * (1 + gap + kRounding));
    EXPECT_TRUE(budget == 0 || plan->peak_memory_bytes <= budget);
  }
}

void ExpectAgreement(Model model, const Optima& optima) {
  if (optima.frontier.empty()) {
    EXPECT_THAT(model.Try().status().message(), HasSubstr("no strategy"));
    return;
  }
  const double least = optima.frontier.back().seconds;
  EXPECT_THAT(optima.least_seconds, DoubleNear(least, least * kRounding));
  ExpectOptimal(model, /*budget=*/0, least);
  for (size_t i = 0; i < optima.frontier.size(); ++i) {
    const auto [peak, seconds] = optima.frontier[i];
    ExpectOptimal(model, peak, seconds);
    if (i > 0) ExpectOptimal(model, peak - 1, optima.frontier[i - 1].seconds);
  }

  const int64_t least_bytes = optima.frontier[0].peak_bytes;
  model.cluster.memory_bytes = least_bytes - 1;
  EXPECT_THAT(model.Try().status().message(),
              HasSubstr(absl::StrCat("reached is ", least_bytes, " bytes")));
  model.cluster.memory_bytes = 0;
  model.query.policy = Policy::kPropagate;
  EXPECT_GE(model.Try().value().cost.seconds(), least * (1 - kRounding));
}

class OptimalityTest : public ::testing::TestWithParam<Family> {};

TEST_P(OptimalityTest, AgreesWithExhaustiveSearch) {
  const Family& family = GetParam();
  int with_tradeoffs = 0;
  for (int seed = 0, graphs = 0; graphs < family.graphs; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const Model model = RandomModel(family, seed).Make();
    const std::optional<Optima> optima = SearchExhaustively(
        model.Check(), model.Mesh(),
        *Cluster::Create(model.Mesh(), model.cluster), kMostPlans);
    if (!optima) continue;
    ++graphs;
    with_tradeoffs += static_cast<int>(optima->frontier.size() > 1);
    ExpectAgreement(model, *optima);
  }
  EXPECT_GE(with_tradeoffs, family.graphs / 5);
}

INSTANTIATE_TEST_SUITE_P(
    RandomGraphs, OptimalityTest,
    ::testing::Values(Family{"Forward1D", {3}, false, 6, 60},
                      Family{"Forward2D", {2, 3}, false, 3, 40},
                      Family{"Training1D", {2}, true, 4, 60},
                      Family{"Training2D", {2, 2}, true, 2, 30},
                      Family{"ManyReaders", {2}, false, 8, 40, true},
                      Family{"ManyReadersTraining", {3}, true, 5, 20, true}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace shardplan
