#include "core/rules/registry.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/errors.h"
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Longer than any op's name. Bounds the work that an unknown name causes.
constexpr int kMaxComparedBytes = 48;

int EditDistance(absl::string_view a, absl::string_view b) {
  absl::InlinedVector<int, kMaxComparedBytes + 1> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    int diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const int replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

void RuleRegistry::Add(Rule rule) {
  const Rule& added = rules_.emplace_back(std::move(rule));
  if (!by_op_.emplace(added.op, &added).second) std::abort();
}

void RuleRegistry::Add(Rule rule, GradientSpec gradient) {
  Add(DeriveGradient(rule, std::move(gradient)));
  Add(std::move(rule));
}

void RuleRegistry::Add(Rule rule, GradientSpec gradient, GradientSpec paddles) {
  Rule derived = DeriveGradient(rule, std::move(gradient));
  derived.second_form =
      std::make_shared<Rule>(DeriveGradient(rule, std::move(paddles)));
  Add(std::move(derived));
  Add(std::move(rule));
}

void RuleRegistry::AddAlias(absl::string_view alias, absl::string_view op,
                            std::initializer_list<Spelling> spellings,
                            const AttrSpecs& own) {
  for (const absl::string_view suffix : {"", "_grad"}) {
    const Rule* original = Find(absl::StrCat(op, suffix));
    if (original == nullptr) continue;
    Rule rule = *original;
    rule.alias_of = std::exchange(rule.op, absl::StrCat(alias, suffix));
    for (AttrSpec& attr : rule.attrs) {
      for (const auto& [name, second_spelling] : spellings) {
        if (attr.name == name) attr.alias = second_spelling;
      }
    }
    for (const AttrSpec& attr : own) {
      const auto same =
          std::ranges::find(rule.attrs, attr.name, &AttrSpec::name);
      (same == rule.attrs.end() ? rule.attrs.emplace_back() : *same) = attr;
    }
    Add(std::move(rule));
  }
}

const Rule* RuleRegistry::Find(absl::string_view op) const {
  const auto found = by_op_.find(op);
  return found == by_op_.end() ? nullptr : found->second;
}

absl::Status RuleRegistry::NotFound(absl::string_view op) const {
  constexpr size_t kOffered = 3;
  const std::string wanted =
      absl::AsciiStrToLower(op.substr(0, kMaxComparedBytes));
  std::vector<std::pair<int, absl::string_view>> nearest;
  for (const Rule& rule : rules_) {
    // Names that hold the given one come first. The difference in length is
    // then the distance, and otherwise a lower bound on it.
    const int gap = std::abs(static_cast<int>(wanted.size() - rule.op.size()));
    if (wanted.size() > 2 && absl::StrContains(rule.op, wanted)) {
      nearest.emplace_back(gap - kMaxComparedBytes, rule.op);
    } else if (nearest.size() < kOffered || gap <= nearest.back().first) {
      nearest.emplace_back(EditDistance(wanted, rule.op), rule.op);
    }
    std::sort(nearest.begin(), nearest.end());
    if (nearest.size() > kOffered) nearest.pop_back();
  }
  return absl::NotFoundError(absl::StrCat(
      "op: got ", Quote(op), ", but no rule has that name; the nearest are ",
      absl::StrJoin(nearest, ", ", [](std::string* out, const auto& entry) {
        absl::StrAppend(out, entry.second);
      })));
}

std::vector<const Rule*> RuleRegistry::SortedByOp() const {
  std::vector<const Rule*> sorted;
  sorted.reserve(rules_.size());
  for (const Rule& rule : rules_) sorted.push_back(&rule);
  std::sort(sorted.begin(), sorted.end(),
            [](const Rule* a, const Rule* b) { return a->op < b->op; });
  return sorted;
}

const RuleRegistry& BuiltinRules() {
  static const RuleRegistry* const kRules = [] {
    auto* registry = new RuleRegistry;
    AddAttentionRules(*registry);
    AddBinaryRules(*registry);
    AddConvolutionRules(*registry);
    AddExpertRules(*registry);
    AddIndexRules(*registry);
    AddLossRules(*registry);
    AddMatmulRules(*registry);
    AddNormRules(*registry);
    AddOpaqueRules(*registry);
    AddOptimizerRules(*registry);
    AddRandomRules(*registry);
    AddReductionRules(*registry);
    AddResampleRules(*registry);
    AddReshapeRules(*registry);
    AddScanRules(*registry);
    AddSliceRules(*registry);
    AddUnaryRules(*registry);
    AddViewRules(*registry);
    return registry;
  }();
  return *kRules;
}

}  // namespace shardplan
