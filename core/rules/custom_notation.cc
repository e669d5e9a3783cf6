#include "core/rules/custom_notation.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

bool IsWordCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }

// signature = tensors "->" tensors
// tensors   = tensor {"," tensor}
// tensor    = ["..."] {name | "1" | "(" name {name} ")"}
class Parser {
 public:
  explicit Parser(absl::string_view text) : text_(text) { Advance(); }

  absl::StatusOr<Notation> Parse() && {
    RETURN_IF_ERROR(ParseTensors(/*of_inputs=*/true, notation_.inputs));
    if (!Accept("->")) return Unexpected("a dim, ',' or '->'");
    RETURN_IF_ERROR(ParseTensors(/*of_inputs=*/false, notation_.outputs));
    if (!token_.empty()) return Unexpected("a dim, ',' or the end");
    return std::move(notation_);
  }

 private:
  void Advance() {
    const absl::string_view rest = absl::StripLeadingAsciiWhitespace(
        text_.substr(offset_ + token_.size()));
    offset_ = text_.size() - rest.size();
    size_t length = 0;
    while (length < rest.size() && IsWordCharacter(rest[length])) ++length;
    if (absl::StartsWith(rest, kEllipsis)) length = kEllipsis.size();
    if (absl::StartsWith(rest, "->")) length = 2;
    token_ = rest.substr(0, length == 0 ? 1 : length);
  }

  bool Accept(absl::string_view token) {
    if (token_ != token) return false;
    Advance();
    return true;
  }

  bool AtName() const {
    return !token_.empty() && IsWordCharacter(token_[0]) &&
           !absl::ascii_isdigit(token_[0]);
  }

  int TakeName() {
    const auto [entry, is_new] = index_of_.emplace(token_, index_of_.size());
    if (is_new) notation_.names.emplace_back(token_);
    Advance();
    return entry->second;
  }

  absl::Status Unexpected(absl::string_view expected) const {
    return Invalid("signature: got ",
                   token_.empty() ? "the end" : Quote(token_), " at column ",
                   offset_ + 1, " of ", Quote(text_), ", but expected ",
                   expected);
  }

  absl::Status ParseDims(Notation::Tensor& tensor) {
    while (AtName() || token_ == "(" || token_ == "1") {
      if (std::ssize(tensor.dims) == kMaxTensorRank.value) {
        return Unexpected(absl::StrCat("no more dims: ", kMaxTensorRank.name,
                                       " is ", kMaxTensorRank.value));
      }
      Notation::FactorList& factors = tensor.dims.emplace_back();
      if (AtName()) {
        factors.push_back(TakeName());
      } else if (Accept("(")) {
        if (!AtName()) return Unexpected("a factor name");
        while (AtName()) factors.push_back(TakeName());
        if (!Accept(")")) return Unexpected("a factor name or ')'");
      } else {
        Advance();
      }
    }
    if (token_ == kEllipsis) {
      return Unexpected("'...' only at the start of a tensor");
    }
    return absl::OkStatus();
  }

  absl::Status ParseTensors(bool of_inputs,
                            std::vector<Notation::Tensor>& tensors) {
    do {
      if (token_ == kEllipsis && !of_inputs && !input_has_ellipsis_) {
        return Unexpected("'...' in an output only if an input has it");
      }
      Notation::Tensor& tensor = tensors.emplace_back();
      tensor.has_ellipsis = Accept(kEllipsis);
      input_has_ellipsis_ = input_has_ellipsis_ || tensor.has_ellipsis;
      RETURN_IF_ERROR(ParseDims(tensor));
    } while (Accept(","));
    if (std::ssize(tensors) > kMaxOperands.value) {
      return PastLimit("signature", tensors.size(), "tensors", kMaxOperands);
    }
    return absl::OkStatus();
  }

  absl::string_view text_;
  size_t offset_ = 0;        // Of the token.
  absl::string_view token_;  // Empty at the end.
  bool input_has_ellipsis_ = false;
  absl::flat_hash_map<absl::string_view, int> index_of_;
  Notation notation_;
};

}  // namespace

absl::StatusOr<Notation> ParseNotation(absl::string_view text) {
  if (std::ssize(text) > kMaxSignatureBytes.value) {
    return PastLimit("signature", text.size(), "bytes", kMaxSignatureBytes);
  }
  return Parser(text).Parse();
}

}  // namespace shardplan
