#include "core/base/folding.h"

#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"

namespace shardplan {
namespace {

TEST(FoldingTest, JoinsOnlyNamesOfOneKind) {
  const struct {
    absl::string_view why;
    std::vector<Named> given;
    std::vector<std::string> want;
  } kCases[] = {
      {"a range", {{"l9.w"}, {"l11.w"}, {"l10.w"}}, {"l{9..11}.w"}},
      {"a layer that differs",
       {{"l0"}, {"b"}, {"l1", 1}, {"l2"}, {"l3"}, {"l4"}},
       {"l{0,2..4}", "l1", "b"}},
      {"every other layer", {{"0"}, {"2"}, {"4"}, {"6"}, {"8"}}, {"{0..8..2}"}},
      {"two numbers",
       {{"l0.e0"}, {"l0.e1"}, {"l1.e0"}, {"l1.e1"}},
       {"l{0,1}.e{0,1}"}},
      {"a missing name",
       {{"l0.e0"}, {"l0.e1"}, {"l1.e0"}},
       {"l{0,1}.e0", "l0.e1"}},
      {"leading zeros", {{"l00"}, {"l01"}, {"l1"}}, {"l0{0,1}", "l1"}},
      {"digits that are no int64",
       {{"99999999999999999999.1"}, {"99999999999999999999.2"}},
       {"99999999999999999999.{1,2}"}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    std::vector<std::string> patterns;
    for (const Folded& folded : FoldNames(c.given))
      patterns.push_back(folded.pattern);
    EXPECT_EQ(patterns, c.want);
  }
}

// The names that `pattern` stands for.
std::vector<std::string> Expand(const std::string& pattern) {
  const size_t open = pattern.find('{');
  if (open == pattern.npos) return {pattern};
  const size_t close = pattern.find('}');
  const std::string list = pattern.substr(open + 1, close - open - 1);
  std::vector<std::string> names;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const std::vector<std::string> parts = absl::StrSplit(item, "..");
    const int last = std::stoi(parts[parts.size() > 1 ? 1 : 0]);
    const int step = parts.size() > 2 ? std::stoi(parts[2]) : 1;
    for (int number = std::stoi(parts[0]); number <= last; number += step) {
      for (const std::string& rest : Expand(pattern.substr(close + 1))) {
        names.push_back(absl::StrCat(pattern.substr(0, open), number, rest));
      }
    }
  }
  return names;
}

TEST(FoldingTest, ExpandsToExactlyTheGivenNames) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::map<std::string, int> want;
    for (int i = 0; i < 3 * trial; ++i) {
      const int layer = random() % 12;
      const int expert = random() % 3;
      want[absl::StrCat("l", layer, ".e", expert)] = random() % 8 == 0;
    }
    std::vector<Named> names;
    names.reserve(want.size());
    for (const auto& [name, kind] : want) names.push_back({name, kind});

    std::map<std::string, int> got;
    for (const Folded& folded : FoldNames(names)) {
      const std::vector<std::string> expanded = Expand(folded.pattern);
      EXPECT_EQ(folded.count, expanded.size());
      for (const std::string& name : expanded) {
        EXPECT_TRUE(got.emplace(name, names[folded.first].kind).second) << name;
      }
    }
    EXPECT_EQ(got, want);
  }
}

}  // namespace
}  // namespace shardplan
