#include "core/rules/custom_rule.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/rules/custom_notation.h"
#include "core/rules/signature_builder.h"

namespace shardplan {
namespace {

// Per factor name. Unset: nothing has settled it yet.
using Sizes = std::vector<std::optional<int64_t>>;

bool IsKnown(const std::optional<int64_t>& size) {
  return size.value_or(kUnknownSize) != kUnknownSize;
}

// Settles the one factor of a dim that is not known, if there is just one.
// Returns whether it learnt anything.
bool SolveDim(const Notation::FactorList& factors, int64_t dim_size,
              Sizes& sizes) {
  int64_t known = 1;
  int open = 0;
  int open_factor = 0;
  for (const int factor : factors) {
    if (IsKnown(sizes[factor])) {
      known = MultiplySizes(known, *sizes[factor]);
    } else {
      ++open;
      open_factor = factor;
    }
  }
  if (open != 1 || known == 0) return false;
  // A size that does not divide is refused when the shapes are matched.
  const int64_t solved = DivideSize(dim_size, known);
  return std::exchange(sizes[open_factor], solved) != solved;
}

// The signature function of a custom rule.
struct CustomSignature {
  struct Marks {
    bool whole = false;
    bool summed = false;
  };

  absl::StatusOr<Sizes> SolveSizes(const OpCall& call) const;
  absl::StatusOr<Signature> operator()(const OpCall& call) const;

  Notation notation;
  Sizes stated_sizes;
  std::vector<Marks> marks;  // Per factor name, then for the ellipsis.
};

absl::StatusOr<Sizes> CustomSignature::SolveSizes(const OpCall& call) const {
  Sizes sizes = stated_sizes;
  for (bool learnt = true; learnt;) {
    learnt = false;
    for (int i = 0; i < call.input_count(); ++i) {
      const auto& dims = notation.inputs[i].dims;
      const int rank = static_cast<int>(dims.size());
      for (int axis = 0; axis < rank; ++axis) {
        learnt |= SolveDim(dims[axis], call.Size(i, axis - rank), sizes);
      }
    }
  }
  // Factors of a dim whose size is unknown may well be unknown themselves.
  for (int i = 0; i < call.input_count(); ++i) {
    const auto& dims = notation.inputs[i].dims;
    const int rank = static_cast<int>(dims.size());
    for (int axis = 0; axis < rank; ++axis) {
      const auto is_dynamic = [&](int f) { return sizes[f] == kUnknownSize; };
      if (call.Size(i, axis - rank) != kUnknownSize &&
          std::none_of(dims[axis].begin(), dims[axis].end(), is_dynamic)) {
        continue;
      }
      for (const int f : dims[axis]) sizes[f] = sizes[f].value_or(kUnknownSize);
    }
  }
  for (size_t factor = 0; factor < sizes.size(); ++factor) {
    if (sizes[factor].has_value()) continue;
    return Invalid(
        "custom_rules: got no size for factor ", Quote(notation.names[factor]),
        " of ", call.op,
        ", but the input shapes do not settle it; state it in sizes");
  }
  return sizes;
}

absl::StatusOr<Signature> CustomSignature::operator()(
    const OpCall& call) const {
  Shape leading_shape;
  // The contract promises an even cut of an unknown dim, not of its factors.
  std::vector<bool> is_input_dim(notation.names.size());
  for (int i = 0; i < call.input_count(); ++i) {
    const Notation::Tensor& tensor = notation.inputs[i];
    const int rank = static_cast<int>(tensor.dims.size());
    RETURN_IF_ERROR(tensor.has_ellipsis ? call.CheckMinRank(i, rank)
                                        : call.CheckRank(i, rank));
    leading_shape = BroadcastShape(leading_shape,
                                   call.ShapeOf(i).first(call.Rank(i) - rank));
    for (const Notation::FactorList& dim : tensor.dims) {
      if (dim.size() == 1) is_input_dim[dim[0]] = true;
    }
  }
  ASSIGN_OR_RETURN(const Sizes sizes, SolveSizes(call));

  SignatureBuilder op(call);
  const auto mark = [&op](const Dims& dims, const Marks& wanted) {
    if (wanted.summed) op.Reduced(dims);
    if (wanted.whole) op.KeepWhole(dims);
  };
  const Dims leading = op.NewDims(leading_shape);
  mark(leading, marks.back());
  Dims factors;
  for (size_t f = 0; f < sizes.size(); ++f) {
    const bool cuttable = IsKnown(sizes[f]) || is_input_dim[f];
    factors.push_back(cuttable ? op.NewDim(*sizes[f]) : op.WholeDim(*sizes[f]));
    mark(factors[-1], marks[f]);
  }
  const auto named_dims = [&](const Notation::Tensor& tensor) {
    Dims dims;
    for (const Notation::FactorList& dim : tensor.dims) {
      Dims parts;
      for (const int factor : dim) parts.push_back(factors[factor]);
      dims.push_back(op.Product(parts));
    }
    return dims;
  };
  for (int i = 0; i < call.input_count(); ++i) {
    const Notation::Tensor& tensor = notation.inputs[i];
    if (tensor.has_ellipsis) {
      op.ExpectBroadcast(i, leading, named_dims(tensor));
    } else {
      op.Expect(i, named_dims(tensor));
    }
  }
  for (const Notation::Tensor& tensor : notation.outputs) {
    op.Output((tensor.has_ellipsis ? leading : Dims()) + named_dims(tensor));
  }
  if (call.input_count() > 1 &&
      std::any_of(marks.begin(), marks.end(),
                  [](const Marks& wanted) { return wanted.summed; })) {
    op.Contracts(leading + factors, call.input_count());
  }
  return op.Build();
}

// Error messages carry the name as it is.
absl::Status CheckOpName(absl::string_view op) {
  constexpr size_t kMaxBytes = 256;
  if (!op.empty() && op.size() <= kMaxBytes &&
      std::all_of(op.begin(), op.end(), absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return Invalid("op: got ", Quote(op), ", but a name is 1 to ", kMaxBytes,
                 " printable ASCII characters without spaces");
}

OperandSpecs NumberedOperands(absl::string_view stem, size_t count) {
  OperandSpecs operands;
  for (size_t i = 0; i < count; ++i) {
    operands.push_back({.name = absl::StrCat(stem, i)});
  }
  return operands;
}

}  // namespace

absl::StatusOr<Rule> CompileCustomRule(const CustomRuleText& text) {
  RETURN_IF_ERROR(CheckOpName(text.op));
  CustomSignature custom;
  ASSIGN_OR_RETURN(custom.notation, ParseNotation(text.signature));
  const Notation& notation = custom.notation;
  custom.stated_sizes.resize(notation.names.size());
  custom.marks.resize(notation.names.size() + 1);

  absl::flat_hash_map<absl::string_view, int> index_of;
  for (const std::string& name : notation.names) {
    index_of.emplace(name, index_of.size());
  }
  const auto find = [&](absl::string_view field,
                        absl::string_view name) -> absl::StatusOr<int> {
    if (index_of.contains(name)) return index_of.at(name);
    return Invalid(field, ": got ", Quote(name), ", but ",
                   Quote(text.signature), " has no such factor");
  };
  for (const auto& [name, size] : text.sizes) {
    ASSIGN_OR_RETURN(const int factor, find("sizes", name));
    if (size < kUnknownSize) {
      return Invalid("sizes[", Quote(name), "]: got ", size,
                     ", but a size is 0 or more, or -1 if unknown");
    }
    custom.stated_sizes[factor] = size;
  }
  if (std::any_of(notation.inputs.begin(), notation.inputs.end(),
                  [](const auto& tensor) { return tensor.has_ellipsis; })) {
    index_of.emplace(kEllipsis, index_of.size());
  }
  for (const absl::string_view name : text.whole) {
    ASSIGN_OR_RETURN(const int factor, find("whole", name));
    custom.marks[factor].whole = true;
  }
  for (const absl::string_view name : text.summed) {
    ASSIGN_OR_RETURN(const int factor, find("summed", name));
    custom.marks[factor].summed = true;
  }
  return Rule{.op = std::string(text.op),
              .inputs = NumberedOperands("x", notation.inputs.size()),
              .outputs = NumberedOperands("out", notation.outputs.size()),
              .signature = std::move(custom)};
}

}  // namespace shardplan
