// A rule: an op's operands and attributes, and the way to its signature.
#ifndef SHARDPLAN_CORE_RULES_RULE_H_
#define SHARDPLAN_CORE_RULES_RULE_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/attrs.h"
#include "core/rules/op_call.h"
#include "core/rules/signature.h"

namespace shardplan {

struct OperandSpec {
  std::string name;
  bool is_optional = false;
  bool is_list = false;  // One or more tensors.
};

// An op's inputs or its outputs. At most one is a list, and then no input is
// optional, so that a flat sequence of tensors has one reading.
class OperandSpecs {
 public:
  // A run of flat operand numbers.
  struct Range {
    int first;
    int count;
  };

  OperandSpecs() = default;
  // From text such as "x, indices[], bias?". Implicit, for rule tables.
  OperandSpecs(const char* text);  // NOLINT(google-explicit-constructor)

  int size() const { return static_cast<int>(specs_.size()); }
  bool empty() const { return specs_.empty(); }
  const OperandSpec& operator[](int index) const { return specs_[index]; }
  auto begin() const { return specs_.begin(); }
  auto end() const { return specs_.end(); }
  void push_back(OperandSpec spec);

  bool has_list() const { return list_index_ >= 0; }
  // The index of `name`, or -1.
  int Find(absl::string_view name) const;
  // Where operand `index` lies among `flat_count` tensors.
  Range Locate(int index, int flat_count) const {
    const int extra = has_list() ? flat_count - size() : 0;
    return {index + (index > list_index_ ? extra : 0),
            1 + (index == list_index_ ? extra : 0)};
  }

  // In the constructor's notation.
  std::string ToString() const;

 private:
  std::vector<OperandSpec> specs_;
  int list_index_ = -1;
};

using SignatureFunction =
    std::function<absl::StatusOr<Signature>(const OpCall&)>;

struct Rule {
  std::string op;
  OperandSpecs inputs = "x";
  OperandSpecs outputs = "out";
  AttrSpecs attrs;
  SignatureFunction signature;
  std::string alias_of;      // The op that this one is another name for.
  bool is_gradient = false;  // Whether it was derived from a forward rule.
  ObligationSet allowed;     // For its calls. Only a RuleBook's copy has any.
  // The same op with Paddle's operands, where those are not the ones above. It
  // answers the calls that do not fit this rule.
  std::shared_ptr<const Rule> second_form;
};

// Checks one call against `rule`, and returns its signature. `outputs` are
// those that the caller gave, if any.
absl::StatusOr<Signature> ApplyRule(const Rule& rule,
                                    absl::Span<const TensorSpec> inputs,
                                    absl::Span<const TensorSpec> outputs,
                                    absl::Span<const Attr> attrs);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_RULE_H_
