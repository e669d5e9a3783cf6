// An op's attributes: what a rule declares, and what a caller gives.
#ifndef SHARDPLAN_CORE_RULES_ATTRS_H_
#define SHARDPLAN_CORE_RULES_ATTRS_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/placement/dtype.h"

namespace shardplan {

using IntList = absl::InlinedVector<int64_t, 6>;

// A value as JSON has it: integers and floats are both numbers. Text is
// borrowed.
using AttrValue = std::variant<bool, double, absl::string_view, IntList>;

struct Attr {
  absl::string_view name;
  AttrValue value;
};

// The integer that `number` stands for, saturated at the int64 range.
std::optional<int64_t> ToInteger(double number);

enum class AttrType : uint8_t { kBool, kInt, kFloat, kStr, kDType, kInts };

absl::string_view AttrTypeName(AttrType type);

struct AttrSpec {
  absl::string_view name;
  AttrType type;
  std::optional<AttrValue> default_value;  // Unset: required.
  absl::string_view alias;                 // A second spelling of the name.
  std::vector<absl::string_view> choices;  // Of text. Empty: any.
  bool is_scalar = false;  // A float that may also be NaN or a bool.

  AttrSpec Or(absl::string_view second_spelling) &&;
  AttrSpec OneOf(std::initializer_list<absl::string_view> allowed) &&;
};
using AttrSpecs = std::vector<AttrSpec>;

// Declarations. Without a default, the attribute is required.
AttrSpec Bool(absl::string_view name, std::optional<bool> preset = {});
AttrSpec Int(absl::string_view name, std::optional<int64_t> preset = {});
AttrSpec Float(absl::string_view name, std::optional<double> preset = {});
// A value for a tensor's elements, whatever their dtype.
AttrSpec Scalar(absl::string_view name, std::optional<double> preset = {});
AttrSpec Str(absl::string_view name, const char* preset = nullptr);
// A preset of "undefined" also lets callers give that: it means "not set".
// A number is read as in Paddle's legacy programs, where -1 is "undefined".
AttrSpec Type(absl::string_view name, const char* preset = nullptr);
AttrSpec Ints(absl::string_view name);
AttrSpec Ints(absl::string_view name, std::initializer_list<int64_t> preset);

// Checked values by name, with defaults filled in. Borrows all that it is
// given. Reading a name that is not declared, or as another type, is a bug in
// the rule and aborts.
class Attrs {
 public:
  // Checks `given` against what `op` declares. Errors are about "attrs".
  absl::Status Bind(absl::string_view op, const AttrSpecs& specs,
                    absl::Span<const Attr> given);

  // Adds the defaults of `specs`, behind the values that are already bound.
  void AddDefaults(const AttrSpecs& specs);

  bool Has(absl::string_view name) const { return Find(name) != nullptr; }
  bool Bool(absl::string_view name) const;
  int64_t Int(absl::string_view name) const;
  double Float(absl::string_view name) const;
  absl::string_view Str(absl::string_view name) const;
  std::optional<DType> Type(absl::string_view name) const;
  absl::Span<const int64_t> Ints(absl::string_view name) const;

  // False where the op has no such attribute, for signatures that ops share.
  bool Flag(absl::string_view name) const { return Has(name) && Bool(name); }

 private:
  struct Bound {
    const AttrSpec* spec;
    const AttrValue* value;
  };

  const AttrValue* Find(absl::string_view name) const;
  const AttrValue& Get(absl::string_view name) const;

  absl::InlinedVector<Bound, 12> bound_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_ATTRS_H_
