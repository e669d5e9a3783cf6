#ifndef SHARDPLAN_CORE_RULES_REGISTRY_H_
#define SHARDPLAN_CORE_RULES_REGISTRY_H_

#include <deque>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/rules/gradient.h"
#include "core/rules/rule.h"

namespace shardplan {

// Rules by op name. Once built it never changes, so readers need no lock.
class RuleRegistry {
 public:
  // An attribute's name, and the second spelling that an alias accepts.
  using Spelling = std::pair<absl::string_view, absl::string_view>;

  RuleRegistry() = default;
  RuleRegistry(const RuleRegistry&) = delete;
  RuleRegistry& operator=(const RuleRegistry&) = delete;

  // Adding a name twice is a bug, and aborts.
  void Add(Rule rule);
  // Also adds "<op>_grad".
  void Add(Rule rule, GradientSpec gradient);
  // And gives that a second form, with the operands of Paddle's gradient op.
  void Add(Rule rule, GradientSpec gradient, GradientSpec paddles);
  // Adds another name for `op`, and for its gradient if it has one. Each of
  // `own` replaces the attribute of its name, or follows the others.
  void AddAlias(absl::string_view alias, absl::string_view op,
                std::initializer_list<Spelling> spellings = {},
                const AttrSpecs& own = {});

  // Null if there is none.
  const Rule* Find(absl::string_view op) const;
  // The NOT_FOUND error for `op`, which offers the nearest names.
  absl::Status NotFound(absl::string_view op) const;
  std::vector<const Rule*> SortedByOp() const;

 private:
  std::deque<Rule> rules_;  // Its elements never move.
  absl::flat_hash_map<absl::string_view, const Rule*> by_op_;
};

// Every op that shardplan knows.
const RuleRegistry& BuiltinRules();

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_REGISTRY_H_
