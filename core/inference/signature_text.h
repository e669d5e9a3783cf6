#ifndef SHARDPLAN_CORE_INFERENCE_SIGNATURE_TEXT_H_
#define SHARDPLAN_CORE_INFERENCE_SIGNATURE_TEXT_H_

#include <string>
#include <vector>

#include "core/rules/rule.h"
#include "core/rules/signature.h"

namespace shardplan {

// The most inputs, and the most outputs, that a text for people shows.
inline constexpr size_t kMaxShownOperands = 8;

// Names for the operands and factors of one call. Factors are a, b, c and so
// on, as they first occur. Both arguments must outlive it.
class SignatureText {
 public:
  SignatureText(const Rule& rule, const Signature& signature);

  std::string InputName(int flat) const;  // "x", or in a list "x[2]".
  std::string OutputName(int flat) const;
  const std::string& FactorName(FactorId id) const { return names_[id]; }
  std::string DimName(Dim dim) const;  // "a", "(a b)", or else its size.

  // "x[a b], y[b c] -> out[a c], with a=8, b=4 (SUM), c=2".
  std::string ToString() const;

 private:
  const Rule& rule_;
  const Signature& signature_;
  std::vector<std::string> names_;  // By FactorId.
  std::vector<FactorId> named_;     // In the order of their names.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_SIGNATURE_TEXT_H_
