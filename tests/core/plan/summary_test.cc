#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;

std::vector<std::string> GroupNames(const Model& model) {
  const Plan plan = model.Try().value();
  std::vector<std::string> names;
  names.reserve(plan.summary.section_groups.size());
  for (const auto& group : plan.summary.section_groups)
    names.push_back(group.name);
  return names;
}

TEST(SummaryTest, FindsLayersInScopes) {
  const struct {
    absl::string_view why;
    std::vector<std::string> scopes, want;
  } kCases[] = {
      {"a number of its own counts first",
       {"t5.h.0.fc1", "t5.h.0.fc2", "t5.h.1.fc1", "t5.h.1.fc2"},
       {"t5.h.{0,1}"}},
      {"or else one that ends a word",
       {"conv1d.block7.a", "conv1d.block8.a"},
       {"conv1d.block{7,8}"}},
      {"or the first of several",
       {"block00_fc2", "block01_fc2"},
       {"block{00,01}"}},
      {"a number within a word is none", {"f(1)", "conv2d"}, {"f(1), conv2d"}},
      {"a long number is no layer",
       {"l.12345678901234567890"},
       {"l.12345678901234567890"}},
      {"a longer layer stands apart", {"0", "1", "2", "2"}, {"{0,1}", "2"}},
      {"other scopes are listed",
       {"a", "", "b", "a", "c", "d", "e"},
       {"a, b, c, ..."}},
      {"the root goes by its ops", {"l0", "", "l1", ""}, {"l{0,1}", "tanh"}},
      {"a loop repeats its layers", {"l0", "l1", "l0", "l1"}, {"l{0,1}"}},
      {"families stay apart", {"enc.0", "dec.0"}, {"enc.0", "dec.0"}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    Model model;
    model.Input("t0", {4});
    for (size_t i = 0; i < c.scopes.size(); ++i) {
      model.Node(absl::StrCat("t", i + 1, " = tanh(t", i, ")"));
      model.query.graph.nodes.back().scope = c.scopes[i];
    }
    std::vector<std::string> want = {""};  // Of the input.
    want.insert(want.end(), c.want.begin(), c.want.end());
    EXPECT_THAT(GroupNames(model), ElementsAreArray(want));
  }
}

TEST(SummaryTest, TakesScopesFromParametersIfThereAreNone) {
  Model model;
  model.query.policy = Policy::kPropagate;
  model.Input("x0", {4, 4});
  for (int i = 0; i < 4; ++i) {
    const std::string weight = absl::StrCat("layers.", i, ".weight");
    model.Parameter(weight, {4, 4})
        .Node(absl::StrCat("h", i, " = matmul(x", i, ", ", weight, ")"))
        .Node(absl::StrCat("x", i + 1, i == 2 ? " = relu(h" : " = tanh(h", i,
                           ")"));
  }
  model.Input("target", {4, 4}).Node("error = subtract(x4, target)");
  EXPECT_THAT(GroupNames(model),
              ElementsAre("", "layers.{0,1,3}", "layers.2", "subtract"));
  const Summary::SectionGroup odd = model.Try()->summary.section_groups[2];
  EXPECT_EQ(odd.family, "layers.");
  EXPECT_EQ(odd.usual_group, 1);
  EXPECT_THAT(odd.sections[0].unusual_nodes, ElementsAre(5));
  EXPECT_THAT(odd.sections[0].unusual_inputs, ElementsAre());
}

}  // namespace
}  // namespace shardplan
